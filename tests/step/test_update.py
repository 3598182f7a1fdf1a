"""Trees, chains, hyperparameters and plain functions, and the errors that guard them."""

import collections
import dataclasses
import re
from typing import Annotated

import optree
import pytest
import torch

import functorch_optim as fo

from ..support import (
    COMPILED_ADAPTER,
    COMPILED_STEP,
    EAGER_FORMS,
    Run,
    cloned,
    close,
    random_params,
    same,
    torch_trained,
    trained,
    wavy,
)

ADAM, RATE, DECAY = fo.scale_by_adam(), fo.scale_by_learning_rate(0.1), fo.add_decayed_weights(0.1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fo.adam(-1.0), "lr must be in [0, inf)"),
        (lambda: fo.adam(float("nan")), "lr must be in"),
        (lambda: fo.adam("1e-3"), "Convert text with float()"),
        (lambda: fo.adam(betas=(0.9, 1.0)), "betas[1] must be in [0, 1)"),
        (lambda: fo.adam(betas=0.9), "betas must be 2 values"),
        (lambda: fo.adam(torch.ones(3)), "must hold one value"),
        (lambda: fo.adam(amsgrad="no"), "True or False"),
        (lambda: fo.adamw(mask="*.bias"), "fo.glob"),
        (lambda: fo.sgd(nesterov=True), "momentum above 0"),
        (lambda: fo.muon(adjust_lr_fn="best"), "must be one of"),
        (lambda: fo.sam(-0.1), "rho must be in"),
        (lambda: fo.multi_steps(fo.sgd(), 0), "every_k must be in [1"),
        (lambda: fo.regex("*.bias"), "is a glob"),
        (lambda: fo.glob("a") and fo.glob("b"), "~, | and &"),
        (lambda: fo.warmup_cosine_decay_schedule(0, 1, 10, 10), "includes the warm-up"),
        (lambda: fo.join_schedules([fo.constant_schedule(1)], [5]), "one fewer"),
        (lambda: fo.chain(fo.scale_by_adam), "Call it"),
        (
            lambda: fo.chain(ADAM, RATE, DECAY),
            "Write chain(scale_by_adam, add_decayed_weights, scale_by_learning_rate)",
        ),
        (lambda: fo.chain(fo.adam(), DECAY), "makes the weights grow"),
        (lambda: fo.chain(fo.scale(-1.0), DECAY), "makes the weights grow"),
        (lambda: fo.chain(RATE, ADAM), "cancels the learning rate"),
        (lambda: fo.chain(fo.adam(), RATE), "flips the sign twice"),
        (lambda: fo.chain(fo.sgd(), fo.sam()), "downhill"),
        (lambda: fo.chain(fo.sam(), fo.asam()), "one SAM stage"),
        (lambda: fo.chain(fo.sam(), fo.sgd(maximize=True)), "the wrong way"),
        (lambda: fo.chain(fo.average_weights(), fo.sgd()), "instead of steps"),
        (lambda: fo.multi_steps(fo.chain(fo.sam(), fo.sgd()), 2), "SAM on each micro-batch"),
        (lambda: fo.chain(fo.trace(0.9), fo.trace(0.5)), "fo.named"),
        (lambda: fo.chain(fo.sam(), fo.adadelta()), "share the hyperparameter 'rho'"),
    ],
)
def test_bad_arguments_and_orders_are_refused_when_built(build, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        build()


def test_an_order_check_can_be_waived():
    tx, w = fo.chain(RATE, DECAY, check=False), torch.ones(1)
    close(tx.update(torch.ones(1), tx.init(w), w)[0], torch.zeros(1), 1e-7)


@pytest.mark.parametrize("form", ["pure", "step"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda g: {k: v for k, v in g.items() if k != "a.bias"}, "lacks 'a.bias'"),
        (lambda g: {**g, "extra": torch.ones(1)}, "unknown 'extra'"),
        (lambda g: {**g, "a.bias": torch.ones(1)}, "At 'a.bias'"),
        (
            lambda g: {**g, "head.weight": g["head.weight"].to_sparse_csr()},
            "sparse tensor at 'head.weight'",
        ),
        (lambda g: {**g, "gain": g["gain"] * 1j}, "Both must be complex"),
        (lambda g: {**g, "gain": 1.0}, "float at 'gain'"),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_bad_gradients_change_nothing(form, spoil, message):
    run = Run(form, fo.adamw(), random_params()).step()
    before = cloned((run.params, run.state))
    with pytest.raises(ValueError, match=message):
        run.step(lambda params, t: spoil(wavy(params, t)))
    same((run.params, run.state), before)


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_pattern_that_matches_nothing_lists_the_nearest_names(form):
    with pytest.raises(ValueError, match=r"matches no parameter. Nearest names: a\.bias"):
        Run(form, fo.adamw(mask=~fo.glob("*.Bias")), random_params())
    optional = fo.adamw(mask=~fo.glob("*.Bias", optional=True))
    same(trained(form, optional, random_params()), trained(form, fo.adamw(), random_params()))


def test_the_state_of_another_chain_or_model_is_refused():
    params = random_params()
    for step in (fo.adam().update, fo.make_step(fo.adam())):
        with pytest.raises(ValueError, match="another chain's state"):
            step(params, fo.sgd(momentum=0.9).init(params), params)
        with pytest.raises(ValueError, match="has shape"):
            step(params, fo.adam().init({**params, "gain": torch.ones(2)}), params)


def test_leaves_pair_by_name_whatever_the_containers():
    Pair = collections.namedtuple("Pair", "weight bias")
    params = collections.OrderedDict(
        z={"bias": torch.ones(1), "weight": torch.ones(1)}, a=[torch.ones(1)]
    )
    grads = {
        "a.0": torch.tensor([1.0]),
        "z.weight": torch.tensor([2.0]),
        "z.bias": torch.tensor([3.0]),
    }
    tx = fo.sgd(1.0, weight_decay=10.0, mask=fo.glob("z.weight"))
    expected = {"z": {"bias": -2.0, "weight": -11.0}, "a": [0.0]}
    pure = fo.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    in_place = fo.make_step(tx)(grads, tx.init(params), params)[0]
    assert optree.tree_map(float, pure) == optree.tree_map(float, in_place) == expected
    assert isinstance(fo.apply_updates(Pair(*torch.ones(2)), Pair(None, torch.ones(()))), Pair)


def test_params_are_needed_only_by_the_stages_that_read_them():
    params = random_params()
    same(
        fo.adam().update(params, fo.adam().init(params))[0],
        fo.adam().update(params, fo.adam().init(params), params)[0],
    )
    with pytest.raises(ValueError, match="add_decayed_weights needs the params"):
        fo.adamw().update(params, fo.adamw().init(params))


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_hyperparameter_is_a_number_a_tensor_a_schedule_or_a_tree(form):
    params = random_params({"a": (2,), "b": (2,), "c": (2,)})
    rates = {"a": 0.1, "b": torch.tensor(0.25), "c": lambda count: 0.5 * (count + 1)}
    moved = trained(
        form, fo.sgd(rates), params, 2, lambda w, t: optree.tree_map(torch.ones_like, w)
    )
    close(moved, {"a": params["a"] - 0.2, "b": params["b"] - 0.5, "c": params["c"] - 1.5})


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_late_leaf_has_its_own_step_but_the_trees_schedule(form):
    def gradient(params, t):
        return {**wavy(params, t), **({"gain": None} if t < 3 else {})}

    def reference(named):
        optimizer = torch.optim.AdamW(named.values(), 0.1)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: t / 10)

    ours = trained(
        form, fo.adamw(fo.linear_schedule(0.0, 0.1, 10)), random_params(), gradient=gradient
    )
    close(ours, torch_trained(reference, random_params(), gradient=gradient))


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_low_precision_weights_get_float32_moments_and_one_rounding(form):
    def large(params, t):  # its square overflows float16
        return {"w": torch.full((3,), 5000.0, dtype=params["w"].dtype)}

    half = Run(form, fo.adam(0.25), {"w": torch.ones(3, dtype=torch.float16)}).step(large, 3)
    same(half.params["w"], torch.full((3,), 0.25, dtype=torch.float16))
    assert {t.dtype for t in optree.tree_leaves(half.checkpoint()["state"]) if t.ndim} == {
        torch.float32
    }


def test_global_norm_takes_any_tree():
    tree = {"a": torch.full((4,), 300.0, dtype=torch.float16), "b": [None, torch.tensor(800.0)]}
    assert (float(fo.global_norm(tree)), float(fo.global_norm({}))) == (1000.0, 0.0)


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_metrics_give_the_applied_rate_and_the_second_gradients_norm(form):
    seen = []

    def gradient(params, t):
        seen.append(wavy(params, t))
        return seen[-1]

    tx = fo.chain(
        fo.clip_by_global_norm(0.1), fo.sam(0.5), fo.sgd(fo.linear_schedule(0.0, 1.0, 10))
    )
    found = Run(form, tx, random_params()).step(gradient, 3).metrics()
    close(
        found, {"lr": torch.tensor(0.2, dtype=torch.float64), "grad_norm": fo.global_norm(seen[-1])}
    )


Memory = collections.namedtuple("Memory", "last calls note")


def _remember(params):
    return Memory(optree.tree_map(torch.zeros_like, params), 0, None)


def _blend(updates, state, params, *, share=0.5):
    blended = optree.tree_map(
        lambda u, last: u + share * last / (state.calls + 1), updates, state.last
    )
    return blended, Memory(updates, state.calls + 1, None)


BLEND = fo.GradientTransformation(_remember, _blend)


@pytest.mark.parametrize("form", [*EAGER_FORMS, COMPILED_ADAPTER])
def test_plain_functions_run_and_resume_between_rules(form):
    params, buffer, last = (
        random_params(),
        dict.fromkeys(random_params(), 0.0),
        dict.fromkeys(random_params(), 0.0),
    )
    for t in range(6):
        buffer = {k: 0.9 * buffer[k] + g for k, g in wavy(params, t).items()}
        params = {k: w - 0.1 * (buffer[k] + 0.5 * last[k] / (t + 1)) for k, w in params.items()}
        last = buffer
    run = Run(form, fo.chain(fo.trace(0.9), BLEND, RATE), random_params())
    close(run.step(times=3).resumed().step(times=3).params, params)


def test_extra_keywords_go_to_the_stages_that_name_them():
    tx, params = fo.chain(BLEND, RATE), {"w": torch.ones(1)}
    state = tx.update(params, tx.init(params), params, grad_fn=None)[1]
    close(tx.update(params, state, params, share=2.0)[0]["w"], torch.tensor([-0.2]), 1e-7)
    with pytest.raises(
        ValueError, match=r"No stage takes the keyword 'shar'. Did you mean 'share'"
    ):
        tx.update(params, state, params, shar=2.0)


def test_a_plain_function_that_raises_leaves_everything_as_it_was():
    def fussy(updates, state):
        raise KeyError("fussy")

    run = Run(
        "step",
        fo.chain(ADAM, fo.GradientTransformation(lambda _: (), fussy), RATE),
        random_params(),
    )
    before = cloned((run.params, run.state))
    with pytest.raises(KeyError):
        run.step()
    same((run.params, run.state), before)


@fo.traceable
@dataclasses.dataclass(frozen=True)
class swap(fo.Rule):
    """Steps by the previous weights: the pattern of writes that Inductor gets wrong if bare."""

    share: Annotated[fo.Hyper, fo.Range(above=0)] = 0.1

    def init_leaf(self, param):
        return {"before": torch.zeros_like(param)}

    def update_leaf(self, grad, state, param, s):
        return state["before"] * s.share - grad, {"before": param}


@pytest.mark.usefixtures("separate_kernels")
@pytest.mark.parametrize("form", [*EAGER_FORMS, COMPILED_STEP])
def test_a_users_rule_may_keep_the_old_weights(form):
    params = start = random_params({"small": (3,), "large": (40_000,)})
    before = dict.fromkeys(params, 0.0)
    for t in range(3):
        params, before = (
            {k: params[k] + 0.1 * before[k] - g for k, g in wavy(params, t).items()},
            params,
        )
    close(trained(form, swap(), start, 3), params)


def test_mistakes_in_a_users_rule_are_named():
    @dataclasses.dataclass(frozen=True)
    class stale(swap):
        def update_leaf(self, grad, state, param, s):
            return grad * self.share, {}

    with pytest.raises(ValueError, match=r"share must be in \(0"):
        swap(0.0)
    with pytest.raises(ValueError, match="read a hyperparameter from `self`"):
        trained("step", stale(), random_params())
