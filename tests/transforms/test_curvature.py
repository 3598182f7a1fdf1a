"""Products with the Hessian, a `TreeRule`'s scalars, and Sophia, which needs both."""

import dataclasses

import pytest
import torch
from torch import nn

import functorch_optim as fo
from functorch_optim.testing import check_transformation

from ..support import (
    EAGER_FORMS,
    Run,
    batch,
    close,
    loss_of,
    network,
    random_params,
    same,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("float64")


def _loss(w):
    return (w["a"].abs().square().sum() * w["b"].abs().square().sum()).log1p() + w["b"].abs()[
        0
    ] ** 3


def _trained(form, tx, params, loss=_loss, steps=1, **backward):
    """The weights after some steps on a loss, in one of the three ways."""
    params = fo.tree.map(torch.clone, params)
    if form == "adapter":
        named = fo.tree.map(nn.Parameter, params)
        optimizer = fo.Optimizer(named.items(), tx)

        def closure():
            optimizer.zero_grad()
            (value := loss(named)).backward(**backward)
            return value

        for _ in range(steps):
            optimizer.step(closure)
        return params
    state, in_place = tx.init(params), fo.make_step(tx)
    for _ in range(steps):
        arguments = torch.func.grad(loss)(params), state, params
        if form == "step":
            params, state = in_place(*arguments, value_fn=loss)
        else:
            updates, state = tx.update(*arguments, value_fn=loss)
            params = fo.apply_updates(params, updates)
    return params


class hessian_times_update(fo.TreeRule):
    takes = "objective"

    def update_tree(self, updates, state, params, objective):
        return objective.hvp(updates), state


class through_at(hessian_times_update):
    def update_tree(self, updates, state, params, objective):
        def gradient(a, b):
            grads = objective.at({"a": a, "b": b}, True)[1]
            return grads["a"], grads["b"]

        own = [(tree["a"], tree["b"]) for tree in (params, updates)]
        return dict(zip("ab", torch.autograd.functional.vjp(gradient, *own)[1], strict=True)), state


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("rule", [hessian_times_update, through_at])
@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_product_is_the_change_of_the_gradient(form, rule, dtype):
    params = {"a": torch.randn(2, 3, dtype=dtype), "b": torch.randn(4)}
    gradient = torch.func.grad(_loss)
    ends = [gradient(fo.tree.add_scale(params, t, gradient(params))) for t in (1e-6, -1e-6)]
    expected = fo.tree.add_scale(params, -1 / 2e-6, fo.tree.sub(*ends))
    close(_trained(form, fo.chain(rule(), fo.sgd(1.0)), params), expected, 1e-7)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
def test_a_closure_may_keep_its_graph_itself():
    params, tx = random_params({"a": (2, 3), "b": (4,)}), fo.sophia(0.1, update_interval=2)
    close(
        _trained("adapter", tx, params, steps=3, create_graph=True),
        _trained("pure", tx, params, steps=3),
    )


def test_gradients_without_a_graph_are_refused():
    model = network()
    optimizer = fo.Optimizer(model, fo.sophia(0.1))
    before = snapshot(model, optimizer)[0]

    def closure():
        loss, params = loss_of(model, batch()), list(model.parameters())
        for param, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
            param.grad = grad
        return loss

    with pytest.raises(ValueError, match="have no graph"):
        optimizer.step(closure)
    same(snapshot(model, optimizer)[0], before)


def test_a_product_has_the_steps_dropout_and_leaves_no_trace():
    def layers():
        torch.manual_seed(0)
        attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        return nn.Sequential(attention, nn.Flatten(), nn.BatchNorm1d(8), nn.Dropout(0.5))

    x, model, twin = torch.randn(5, 2, 4), layers(), layers()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        grads = torch.autograd.grad(twin(x).exp().sum(), twin.parameters(), create_graph=True)
    products, draw = torch.autograd.grad(grads, twin.parameters(), fo.detach(grads)), torch.rand(1)
    layers()

    def closure():
        (loss := model(x).exp().sum()).backward()
        return loss

    fo.Optimizer(model, fo.chain(hessian_times_update(), fo.sgd(1.0))).step(closure)
    close(
        list(model.parameters()),
        [w - h for w, h in zip(twin.parameters(), products, strict=True)],
        1e-7,
    )
    close((list(model.buffers()), torch.rand(1)), (list(twin.buffers()), draw))


@dataclasses.dataclass(frozen=True)
class shaken_tree(fo.TreeRule):
    lr: fo.Hyper
    betas: tuple[fo.Hyper, fo.Hyper] = (0.5, 2.0)
    seed: int = 3

    role, needs_uniform = "rate", True

    def update_tree(self, updates, state, params, s):
        shaken = fo.tree.map(lambda g, u: g * s.betas[0] + u * s.betas[1], updates, s.uniform)
        return fo.tree.scale(-s.lr, shaken), state


@fo.traceable
@dataclasses.dataclass(frozen=True)
class shaken_leaf(fo.Rule):
    lr: fo.Hyper
    betas: tuple[fo.Hyper, fo.Hyper] = (0.5, 2.0)
    seed: int = 3

    role, needs_uniform = "rate", True

    def update_leaf(self, grad, state, param, s):
        return -s.lr * (grad * s.betas[0] + s.uniform * s.betas[1]), {}


shaken_leaf.__name__ = shaken_tree.__name__  # A stream goes by the stage's name.


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_tree_rule_has_the_scalars_of_a_rule(form):
    schedule = fo.linear_schedule(0.1, 0.0, 5)
    ours, expected = (
        Run(form, rule(schedule), random_params()) for rule in (shaken_tree, shaken_leaf)
    )
    close(ours.step(times=3).params, expected.step(times=3).params)
    close(ours.metrics(), expected.metrics())


def test_a_tree_rules_hyperparameters_follow_a_scheduler_in_all_groups():
    def run(rule):
        tx = fo.with_groups(rule(0.1), {"own": fo.Group(fo.glob("a.*"))})
        run = Run("adapter", tx, random_params())
        scheduler, readers = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5), []
        for _ in range(3):
            readers.append(run.step().optimizer._adapter.views.latest)
            scheduler.step()
        assert readers[0] is readers[-1]  # It has not planned anew.
        return run

    ours = run(shaken_tree)
    close(ours.params, run(shaken_leaf).params)
    ours.optimizer.param_groups[0]["lr"] = 1.0
    with pytest.raises(ValueError, match="uses 'lr' for the whole tree"):
        ours.step()


def test_a_tree_rule_refuses_factors_for_some_leaves():
    tx = fo.with_layer_decay(shaken_tree(0.1), 0.5, embeddings=fo.glob("a"), blocks=r"(\d)")
    with pytest.raises(ValueError, match="uses 'lr' for the whole tree"):
        tx.init({"a": torch.ones(1), "b1": torch.ones(1)})


def test_a_tree_rule_with_scalars_keeps_the_contract():
    check_transformation(shaken_tree(fo.linear_schedule(0.1, 0.0, 5)))


class signs(fo.TreeRule):
    """The random signs that Sophia draws."""

    needs_uniform = True

    def update_tree(self, updates, state, params, s):
        return fo.tree.map(lambda u: torch.where(u < 0.5, 1.0, -1.0), s.uniform), state


signs._marker.__name__ = "scale_by_sophia"


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_sophia_follows_algorithm_3_of_its_paper(form):
    def loss(w):
        return (a @ w).sin().sum() + w.square().sum()

    a, w = torch.randn(6, 6), torch.randn(6)
    tx = fo.sophia(0.1, betas=(0.8, 0.5), gamma=2.0, update_interval=3, weight_decay=0.2)
    found = _trained(form, tx, {"w": w}, lambda params: loss(params["w"]), steps=8)["w"]
    m, h, state, clipped = 0, 0, signs().init({"w": w}), []
    for t in range(1, 9):
        z, state = signs().update({"w": w}, state)
        m = 0.8 * m + 0.2 * torch.func.grad(loss)(w)
        if t % 3 == 1:
            h = 0.5 * h + 0.5 * z["w"] * (torch.func.hessian(loss)(w) @ z["w"])
        ratio = m / (2.0 * h).clamp(min=1e-12)
        w = w - 0.1 * 0.2 * w - 0.1 * ratio.clamp(-1, 1)
        clipped += (ratio.abs() > 1).tolist()
    assert set(clipped) == {True, False}
    close(found, w)


def test_sophias_estimate_has_the_hessians_diagonal_as_its_mean():
    a, w, tx = torch.randn(3, 3), torch.zeros(2000, 3), fo.scale_by_sophia((0.0, 0.0))
    _, state = tx.update(w, tx.init(w), w, value_fn=lambda w: (w @ a).square().sum() / 2)
    estimates = state["sophia"]["hessian"]
    errors = estimates.mean(0) - (a @ a.T).diagonal()
    assert (errors.abs() < 4 * estimates.std(0) / 2000**0.5).all()


def test_derivatives_pass_through_sophias_hessian():
    def final(a, gamma):
        tx = fo.sophia(0.1, betas=(0.5, 0.5), gamma=gamma, update_interval=2)
        return _trained("pure", tx, {"a": a, "b": torch.ones(1)}, steps=3)["a"]

    inputs = torch.tensor([0.2, 0.1], requires_grad=True), torch.tensor(9.0, requires_grad=True)
    assert torch.autograd.gradcheck(final, inputs, fast_mode=True)
    assert torch.autograd.grad(final(*inputs).sum(), inputs)[1].abs() > 1e-5
