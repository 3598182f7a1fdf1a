"""The optimizers that torch has, against torch.optim in float64."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import functorch_optim as fo

from ..support import (
    EAGER_FORMS,
    Run,
    cloned,
    close,
    random_params,
    through_a_file,
    torch_trained,
    trained,
    wavy,
)

pytestmark = pytest.mark.usefixtures("float64")

FLAG, DECAY, EPS = st.booleans(), st.floats(0.0, 0.999), st.floats(1e-10, 1e-2)
COMMON = {"lr": st.floats(1e-4, 0.03), "maximize": FLAG}
DECAYED = {**COMMON, "weight_decay": st.just(0.0) | st.floats(0.0, 0.3)}
ADAM = {**DECAYED, "betas": st.tuples(st.floats(0.0, 0.95), st.floats(0.5, 0.999)), "eps": EPS}
MOMENTUM = st.just(0.0) | st.floats(0.1, 0.95)
OPTIONS = {
    "SGD": {**DECAYED, "momentum": MOMENTUM, "dampening": st.floats(0, 1), "nesterov": FLAG},
    "Adam": {**ADAM, "amsgrad": FLAG, "decoupled_weight_decay": FLAG},
    "AdamW": {**ADAM, "amsgrad": FLAG},
    "Adamax": ADAM,
    "NAdam": {**ADAM, "momentum_decay": st.floats(0, 0.1), "decoupled_weight_decay": FLAG},
    "RAdam": {**ADAM, "decoupled_weight_decay": FLAG},
    "RMSprop": {
        **DECAYED,
        "alpha": st.floats(0.5, 0.999),
        "eps": EPS,
        "momentum": MOMENTUM,
        "centered": FLAG,
    },
    "Adagrad": {**DECAYED, "lr_decay": DECAY, "initial_accumulator_value": DECAY, "eps": EPS},
    "Adadelta": {**DECAYED, "rho": DECAY, "eps": EPS},
    "Rprop": {
        **COMMON,
        "etas": st.tuples(st.floats(0.1, 0.9), st.floats(1.1, 2)),
        "step_sizes": st.tuples(EPS, st.floats(0.02, 1)),
    },
    "ASGD": {**DECAYED, "lambd": DECAY, "alpha": DECAY, "t0": st.floats(0, 30)},
    "Adafactor": {
        **DECAYED,
        "beta2_decay": st.floats(-1, -0.1),
        "eps": st.tuples(st.none() | EPS, DECAY),
        "d": st.floats(1, 2),
    },
}
MUON = {
    "lr": COMMON["lr"],
    "weight_decay": DECAYED["weight_decay"],
    "momentum": st.floats(0, 0.95),
    "nesterov": FLAG,
    "ns_coefficients": st.sampled_from([(3.4445, -4.775, 2.0315), (1.5, -0.5, 0.0)]),
    "eps": EPS,
    "ns_steps": st.integers(0, 6),
    "adjust_lr_fn": st.sampled_from([None, "original", "match_rms_adamw"]),
}
SHAPES = {"conv": (3, 2, 4), "matrix": (2, 70), "vector": (5,), "scalar": ()}
MATRICES = {"wide": (4, 9), "tall": (9, 4)}


def _gappy(params, t):
    return {k: None if k == "vector" and t % 3 == 0 else g for k, g in wavy(params, t).items()}


def _valid(options):
    if options.get("nesterov"):
        return {**options, "dampening": 0.0, "momentum": options["momentum"] or 0.5}
    return options


@pytest.mark.parametrize("name", OPTIONS)
@given(data=st.data())
def test_it_matches_torch(name, data):
    options, params = _valid(data.draw(st.fixed_dictionaries(OPTIONS[name]))), random_params(SHAPES)
    build = getattr(torch.optim, name)
    expected = torch_trained(lambda named: build(named.values(), **options), params, 20, _gappy)
    for form in EAGER_FORMS:
        close(trained(form, getattr(fo, name.lower())(**options), params, 20, _gappy), expected)


@pytest.mark.parametrize("name", [*OPTIONS, "Muon"])
def test_it_has_torchs_options_and_defaults(name):
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    ours = inspect.signature(getattr(fo, name.lower())).parameters
    algorithmic = theirs.keys() - {"params", "foreach", "fused", "capturable", "differentiable"}
    assert algorithmic == OPTIONS.get(name, MUON).keys()
    assert {k: ours[k].default for k in algorithmic} == {k: theirs[k].default for k in algorithmic}


@pytest.mark.parametrize("name", [*OPTIONS, "Muon"])
@given(data=st.data())
def test_it_continues_a_checkpoint_of_torchs(name, data):
    options = data.draw(st.fixed_dictionaries(OPTIONS.get(name, MUON)))
    options = options if name == "Muon" else _valid(options)
    named = {
        k: nn.Parameter(w) for k, w in random_params(MATRICES if name == "Muon" else SHAPES).items()
    }
    theirs = getattr(torch.optim, name)(named.values(), **options)

    def steps(start, stop):
        for t in range(start, stop):
            for key, grad in wavy(cloned(named), t).items():
                named[key].grad = grad
            theirs.step()

    steps(0, 5)
    # The checkpoint brings the options, but where the decay stands is the chain's to say.
    placed = {key: options[key] for key in options.keys() & {"decoupled_weight_decay"}}
    ours = Run("adapter", getattr(fo, name.lower())(**placed), named)
    ours.optimizer.load_state_dict(through_a_file(theirs.state_dict()))
    ours.t = 5
    steps(5, 8)
    close(ours.step(times=3).params, cloned(named), 5e-3 if name == "Muon" else 1e-9)
    for key, param in named.items():
        for entry, value in theirs.state[param].items():
            mine = ours.optimizer.state[ours.named[key]][entry]
            close(mine.double(), value, 5e-3 if name == "Muon" else 1e-9)


def _muon_by_formula(
    params,
    steps,
    lr,
    weight_decay,
    momentum,
    nesterov,
    ns_coefficients,
    eps,
    ns_steps,
    adjust_lr_fn,
):
    """The iteration acts on singular values alone, so this takes another road to it."""
    params, buffers, (a, b, c) = dict(params), dict.fromkeys(params, 0.0), ns_coefficients
    for t in range(steps):
        for key, grad in wavy(params, t).items():
            buffers[key] = momentum * buffers[key] + (1 - momentum) * grad
            x = (1 - momentum) * grad + momentum * buffers[key] if nesterov else buffers[key]
            left, values, right = torch.linalg.svd(x / max(x.norm(), eps), full_matrices=False)
            for _ in range(ns_steps):
                values = a * values + b * values**3 + c * values**5
            rows, columns = grad.shape
            matched = adjust_lr_fn == "match_rms_adamw"
            size = 0.2 * max(rows, columns) ** 0.5 if matched else max(1, rows / columns) ** 0.5
            params[key] = (
                params[key] * (1 - lr * weight_decay) - lr * size * (left * values) @ right
            )
    return params


@given(options=st.fixed_dictionaries(MUON))
def test_muon_matches_its_formula(options):
    params = random_params(MATRICES)
    for form in EAGER_FORMS:
        close(
            trained(form, fo.muon(**options), params, 20), _muon_by_formula(params, 20, **options)
        )


@given(options=st.fixed_dictionaries(MUON))
def test_muon_matches_torch_as_far_as_its_bf16_iteration_goes(options):
    params, grads = (
        random_params(MATRICES),
        [random_params(MATRICES, seed=t + 1) for t in range(20)],
    )

    def gradient(_, t):
        return cloned(grads[t])

    theirs = torch_trained(
        lambda named: torch.optim.Muon(named.values(), **options), params, 20, gradient
    )
    ours = trained("pure", fo.muon(**options), params, 20, gradient)
    for key, start in params.items():
        assert (ours[key] - theirs[key]).norm() < 0.03 * (theirs[key] - start).norm()


def test_muon_with_adamw_for_the_rest():
    params = random_params(
        {
            "embed.weight": (6, 4),
            "hidden.weight": (4, 4),
            "hidden.bias": (4,),
            "head.weight": (2, 4),
        }
    )
    hidden = fo.min_ndim(2) & ~fo.glob("embed.*", "head.*")
    ours = trained(
        "adapter",
        fo.partition({"muon": (hidden, fo.muon(0.02)), "adamw": (None, fo.adamw())}),
        params,
    )
    expected = torch_trained(lambda named: torch.optim.AdamW(named.values()), params)
    expected |= trained("pure", fo.muon(0.02), {"hidden.weight": params["hidden.weight"]})
    close(ours, expected)
    with pytest.raises(ValueError, match=r"'hidden.bias'.*not a matrix.*partition"):
        fo.muon().init(params)


def test_raw_eps_is_tensorflows_adam():
    params, (b1, b2), eps = random_params({"w": (5,)}), (0.5, 0.9), 1e-2
    w, m, v = params["w"], 0, 0
    for k in range(1, 21):
        g = wavy({"w": w}, k - 1)["w"]
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        w = w - 0.1 * (1 - b2**k) ** 0.5 / (1 - b1**k) * m / (v.sqrt() + eps)
    close(trained("pure", fo.adam(0.1, betas=(b1, b2), eps=eps, raw_eps=True), params, 20)["w"], w)


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize(
    ("stage", "clip"),
    [
        (fo.clip_by_global_norm(0.3), nn.utils.clip_grad_norm_),
        (fo.clip(0.3), nn.utils.clip_grad_value_),
    ],
)
def test_clips_match_torchs(form, stage, clip):
    params = random_params()
    expected = torch_trained(
        lambda named: torch.optim.SGD(named.values(), 0.1),
        params,
        before_step=lambda named: clip(named.values(), 0.3),
    )
    close(trained(form, fo.chain(stage, fo.sgd(0.1)), params), expected)
