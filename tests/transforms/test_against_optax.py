"""What torch lacks, against real Optax in float64."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import functorch_optim as fo

from ..support import EAGER_FORMS, Run, close, random_params, trained, wavy

jax.config.update("jax_enable_x64", True)

FLAG, EPS, BETA = st.booleans(), st.floats(1e-10, 1e-2), st.floats(0.1, 0.99)
LR, DECAY = st.floats(1e-4, 0.03), st.just(0.0) | st.floats(0.0, 0.3)
ADAM = {"lr": LR, "betas": st.tuples(BETA, BETA), "eps": EPS, "weight_decay": DECAY}
THREE = {**ADAM, "betas": st.tuples(BETA, BETA, BETA)}
OPTIONS = {
    "lion": {"lr": LR, "betas": ADAM["betas"], "weight_decay": DECAY},
    "lamb": ADAM,
    "lars": {
        "lr": LR,
        "weight_decay": DECAY,
        "trust_coefficient": BETA,
        "eps": EPS,
        "momentum": BETA,
        "nesterov": FLAG,
    },
    "adabelief": {**ADAM, "eps_root": EPS, "nesterov": FLAG},
    "ademamix": {**THREE, "alpha": st.floats(0, 8)},
    "yogi": {"lr": LR, "betas": ADAM["betas"], "eps": EPS},
    "novograd": ADAM,
    "prodigy": {
        **ADAM,
        "lr": st.floats(0.5, 1),
        "beta3": st.none() | BETA,
        "estim_lr0": st.floats(1e-4, 1e-2),
        "estim_lr_coef": st.floats(0.5, 1.5),
        "safeguard_warmup": FLAG,
    },
    "schedule_free_adamw": {**ADAM, "weight_lr_power": st.floats(0, 3)},
}
PARAMS = random_params({"conv": (3, 2, 4), "matrix": (2, 70), "vector": (5,)})
MATRIX_ONLY = {"conv": False, "matrix": True, "vector": False}


def _to_jax(tree):
    return {key: jnp.asarray(value.numpy()) for key, value in tree.items()}


def _to_torch(tree):
    return {key: torch.tensor(np.asarray(value)) for key, value in tree.items()}


def _jitted(tx):
    """Outside jit, each of these wrappers' branches is compiled again at every step."""
    return optax.GradientTransformation(tx.init, jax.jit(tx.update))


def _optax_run(tx, params=PARAMS, steps=20, gradient=wavy):
    params = _to_jax(params)
    state = tx.init(params)
    for t in range(steps):
        updates, state = tx.update(_to_jax(gradient(_to_torch(params), t)), state, params)
        params = optax.apply_updates(params, updates)
    return _to_torch(params), state


def _optax(name, lr, **options):
    if name != "prodigy":
        options.update({f"b{i + 1}": beta for i, beta in enumerate(options.pop("betas", ()))})
    return (getattr(optax, name, None) or getattr(optax.contrib, name))(lr, **options)


def _check(ours, theirs, params=PARAMS, gradient=wavy):
    expected = _optax_run(theirs, params, gradient=gradient)[0]
    for form in EAGER_FORMS:
        close(trained(form, ours, params, 20, gradient), expected)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.slow
@given(data=st.data())
def test_it_matches_optax(name, data):
    options = data.draw(st.fixed_dictionaries(OPTIONS[name]))
    _check(getattr(fo, name)(**options), _optax(name, **options))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled(4)
def test_defaults_and_a_schedule_match_optax(name):
    def rate(count):
        return 0.01 * (1 + (count.double() if torch.is_tensor(count) else float(count))) ** 0.5

    _check(getattr(fo, name)(rate), _optax(name, rate))
    defaults = [
        next(iter(inspect.signature(f).parameters.values())).default
        for f in (getattr(fo, name), getattr(optax, name, None) or getattr(optax.contrib, name))
    ]
    assert defaults[0] == defaults[1]


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        ("lion", "mask"),
        ("lamb", "mask"),
        ("ademamix", "mask"),
        ("lars", "weight_decay_mask"),
        ("adabelief", "weight_decay_mask"),
        ("prodigy", "weight_decay_mask"),
    ],
)
@pytest.mark.sampled(3)
def test_decay_masks_match_optax(name, keyword):
    ours = getattr(fo, name)(0.5 if name == "prodigy" else 0.01, weight_decay=0.3, mask=MATRIX_ONLY)
    _check(
        ours,
        _optax(
            name, 0.5 if name == "prodigy" else 0.01, weight_decay=0.3, **{keyword: MATRIX_ONLY}
        ),
    )


@pytest.mark.parametrize("name", ["novograd", "schedule_free_adamw", "adafactor"])
def test_a_decay_inside_a_rule_obeys_its_mask(name):
    masked, always, never = (
        trained("adapter", getattr(fo, name)(0.01, weight_decay=decay, mask=mask), PARAMS)
        for decay, mask in [(0.3, MATRIX_ONLY), (0.3, None), (0.0, None)]
    )
    close(masked, {**never, "matrix": always["matrix"]})
    assert not torch.allclose(always["vector"], never["vector"])


def test_prodigy_finds_a_rate():
    def bowl(params, t):
        return dict(params)

    _check(fo.prodigy(), optax.contrib.prodigy(), gradient=bowl)
    assert Run("adapter", fo.prodigy(), PARAMS).step(bowl, 20).metrics()["estim_lr"] > 1e-4


def test_schedule_free_warm_up_and_evaluation_weights():
    # Optax's warm-up computes in float32, which holds these numbers exactly.
    options = {"lr": 2.0**-5, "warmup_steps": 8, "weight_decay": 0.1}
    tx, (trained_weights, state) = (
        fo.schedule_free_adamw(**options),
        _optax_run(_optax("schedule_free_adamw", **options)),
    )
    expected = _to_torch(optax.contrib.schedule_free_eval_params(state, _to_jax(trained_weights)))
    pure, adapter = (Run(form, tx, PARAMS).step(times=20) for form in ("pure", "adapter"))
    close(pure.params, trained_weights)
    close(fo.eval_params(tx, pure.state, pure.params), expected)
    adapter.optimizer.eval()
    close(adapter.params, expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (fo.ema(0.7), optax.ema(0.7)),
        (fo.ema(0.7, debias=False), optax.ema(0.7, debias=False)),
        (fo.trace(0.7, nesterov=True), optax.trace(0.7, nesterov=True)),
        (fo.centralize(), optax.centralize()),
        (fo.clip(0.3), optax.clip(0.3)),
        (fo.scale(0.3), optax.scale(0.3)),
        (fo.clip_by_block_rms(0.75), optax.clip_by_block_rms(0.75)),
        (fo.scale_by_trust_ratio(), optax.scale_by_trust_ratio()),
        (
            fo.scale_by_trust_ratio(3.0, trust_coefficient=0.5, eps=0.1),
            optax.scale_by_trust_ratio(3.0, 0.5, 0.1),
        ),
        (
            fo.masked(fo.scale_by_adam(), MATRIX_ONLY),
            optax.masked(optax.scale_by_adam(), MATRIX_ONLY),
        ),
    ],
    ids=lambda tx: type(tx).__name__,
)
def test_stages_match_optax(ours, theirs):
    _check(fo.chain(ours, fo.sgd(0.05)), optax.chain(theirs, optax.sgd(0.05)))


def test_a_trust_ratio_leaves_zero_weights_free_to_move():
    _check(
        fo.lamb(0.01), optax.lamb(0.01), {**PARAMS, "vector": torch.zeros(5, dtype=torch.float64)}
    )


def test_adaptive_grad_clip_matches_optax_on_transposed_weights():
    params = {
        "matrix": PARAMS["matrix"].T * torch.linspace(0, 4, 70)[:, None],
        "vector": PARAMS["vector"],
    }
    ours = trained("step", fo.chain(fo.adaptive_grad_clip(0.2), fo.sgd(0.1)), params, 20)
    theirs = optax.chain(optax.adaptive_grad_clip(0.2), optax.sgd(0.1))
    expected = _optax_run(theirs, {**params, "matrix": params["matrix"].T})[0]
    close(ours, {**expected, "matrix": expected["matrix"].T})


def _sometimes_nan(params, t):
    grads = wavy(params, t)
    grads["vector"][1] = torch.nan if t in (0, 3, 4, 11) else 0.5
    return grads


def test_zero_nans_matches_optax():
    _check(
        fo.chain(fo.zero_nans(), fo.adam(0.01)),
        optax.chain(optax.zero_nans(), optax.adam(0.01)),
        gradient=_sometimes_nan,
    )


def test_apply_if_finite_matches_optax():
    _check(
        fo.apply_if_finite(fo.adam(0.01)),
        _jitted(optax.apply_if_finite(optax.adam(0.01), 100)),
        gradient=_sometimes_nan,
    )


@pytest.mark.parametrize("mean", [True, False])
def test_multi_steps_matches_optax(mean):
    theirs = optax.MultiSteps(optax.sgd(0.01, 0.9), 3, mean, accumulator_dtype=jnp.float64)
    _check(fo.multi_steps(fo.sgd(0.01, momentum=0.9), 3, use_grad_mean=mean), _jitted(theirs))


def test_lookahead_matches_optax():
    theirs = optax.lookahead(optax.adam(0.05), 3, 0.4)
    params = optax.LookaheadParams.init_synced(_to_jax(PARAMS))
    state = theirs.init(params)
    for t in range(20):
        updates, state = theirs.update(_to_jax(wavy(_to_torch(params.fast), t)), state, params)
        params = optax.apply_updates(params, updates)
    ours = Run("pure", fo.lookahead(fo.adam(0.05), 3, 0.4), PARAMS).step(times=20)
    close(
        (ours.params, ours.state["slow_params"]), (_to_torch(params.fast), _to_torch(params.slow))
    )


VALUE, STEPS, SHARE = st.floats(1e-3, 2), st.integers(1, 40), st.floats(0.1, 0.4)
CYCLE = st.fixed_dictionaries(
    {
        "init_value": VALUE,
        "peak_value": VALUE,
        "warmup_steps": st.integers(0, 5),
        "decay_steps": st.integers(6, 20),
        "end_value": VALUE,
    }
)
SCHEDULES = {
    "constant_schedule": st.tuples(VALUE),
    "linear_schedule": st.tuples(VALUE, VALUE, st.integers(0, 40), STEPS),
    "polynomial_schedule": st.tuples(VALUE, VALUE, VALUE, STEPS, STEPS),
    "cosine_decay_schedule": st.tuples(VALUE, STEPS, SHARE, st.floats(1, 3)),
    "warmup_cosine_decay_schedule": st.tuples(
        VALUE, VALUE, st.integers(0, 9), st.integers(10, 50), VALUE, st.floats(1, 3)
    ),
    "exponential_decay": st.tuples(
        VALUE, STEPS, st.floats(0.1, 1.1), STEPS, FLAG, st.none() | VALUE
    ),
    "piecewise_constant_schedule": st.tuples(
        VALUE, st.none() | st.dictionaries(st.integers(0, 40), VALUE)
    ),
    "cosine_onecycle_schedule": st.tuples(
        st.integers(10, 50), VALUE, SHARE, st.floats(1, 50), st.floats(1, 1e4)
    ),
    "linear_onecycle_schedule": st.tuples(
        st.integers(10, 50), VALUE, SHARE, st.floats(0.6, 0.9), st.floats(1, 50)
    ),
    "sgdr_schedule": st.tuples(st.lists(CYCLE, min_size=1, max_size=3)),
}


def _same_curve(ours, theirs):
    expected = torch.tensor([float(theirs(np.float64(t))) for t in range(60)], dtype=torch.float64)
    close(ours(torch.arange(60)), expected)
    close(torch.stack([ours(t) for t in range(60)]), expected)


@pytest.mark.parametrize("name", SCHEDULES)
@given(data=st.data())
@pytest.mark.sampled(4)
def test_schedules_match_optax(name, data):
    arguments = data.draw(SCHEDULES[name])
    _same_curve(getattr(fo, name)(*arguments), getattr(optax, name)(*arguments))
    ours, theirs = (
        {k: p.default for k, p in inspect.signature(getattr(library, name)).parameters.items()}
        for library in (fo, optax)
    )
    assert list(ours.items()) == list(theirs.items())


def test_join_schedules_matches_optax():
    ours, theirs = (
        library.join_schedules(
            [
                library.linear_schedule(0.0, 1.0, 10),
                library.constant_schedule(0.5),
                library.cosine_decay_schedule(2.0, 20),
            ],
            [8, 30],
        )
        for library in (fo, optax)
    )
    _same_curve(ours, theirs)


def test_the_schedules_that_optax_lacks_match_their_formulas():
    _same_curve(
        fo.warmup_stable_decay_schedule(0.1, 2.0, 10, 50, 15, 0.3),
        lambda t: np.interp(t, [0, 10, 35, 50], [0.1, 2.0, 2.0, 0.3]),
    )
    _same_curve(
        fo.inverse_sqrt_schedule(0.0, 2.0, 9),
        lambda t: 2.0 * 3 * min(max(t, 1) ** -0.5, t * 9**-1.5),
    )
