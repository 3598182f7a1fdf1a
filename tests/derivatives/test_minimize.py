"""`minimize` on problems with known answers. `test_implicit.py` has it under each transform."""

import functools
import typing

import pytest
import torch
from torch.func import grad, jvp, vmap

import functorch_optim as fo

from ..support import close, same
from .test_implicit import _inputs, ridge, ridge_loss

pytestmark = pytest.mark.usefixtures("float64")


def rosenbrock(w, a=1.0):
    return (a - w["x"]) ** 2 + 100 * (w["y"] - w["x"] ** 2) ** 2


def _start(dtype=torch.float64):
    return {"x": torch.tensor(-1.2, dtype=dtype), "y": torch.tensor(1.0, dtype=dtype)}


@pytest.mark.parametrize(("dtype", "tol"), [(torch.float64, 1e-12), (torch.float32, 1e-6)])
def test_it_finds_rosenbrocks_minimum(dtype, tol):
    params, value, steps, converged = fo.minimize(rosenbrock, _start(dtype))
    assert converged and 10 < steps < 60
    same(value, rosenbrock(params))
    close(params, fo.tree.ones_like(params), 5 * tol)


@pytest.mark.parametrize(
    "tx",
    [
        fo.sgd(0.03, momentum=0.6),
        fo.chain(fo.sgd(1.0), fo.scale_by_backtracking_linesearch(20)),
        fo.multi_steps(fo.sgd(0.03, momentum=0.6), 2),
    ],
    ids=["momentum", "backtracking", "gated"],
)
def test_any_chain_serves(tx):
    found = fo.minimize(ridge_loss, torch.zeros(3), _inputs(), tx=tx, tol=1e-5)
    assert found.converged
    close(found.params, ridge(None, *_inputs()), 1e-5)


@pytest.mark.parametrize("tx", [fo.lbfgs(), fo.sgd(0.2, momentum=0.3)], ids=["lbfgs", "sgd"])
def test_each_member_of_a_vmap_ends_as_it_would_alone(tx):
    def run(a):
        return fo.minimize(lambda w: (w - a).cosh().sum(), torch.zeros(2), tx=tx, tol=1e-3)

    targets = torch.tensor([[0.0, 0.0], [0.1, 0.0], [2.0, -1.0], [torch.nan, 0.0]])
    found = vmap(run)(targets)
    assert found.converged.tolist() == [True, True, True, False]
    assert found.steps[0] == found.steps[3] == 0 < found.steps[1] < found.steps[2]
    for i in range(3):
        close(tuple(x[i] for x in found), tuple(run(targets[i])))


def test_the_values_derivative_needs_no_solve():
    def value(*args, solve=None):
        return fo.minimize(ridge_loss, torch.zeros(3), args, tol=1e-8, solve=solve).value

    def expected(*args):
        return ridge_loss(ridge(None, *args), *args)

    close(grad(value, (0, 1, 2))(*_inputs()), grad(expected, (0, 1, 2))(*_inputs()), 1e-7)
    forward = functools.partial(value, solve=fo.solve_cg)  # This also moves the params.
    close(jvp(forward, _inputs(), _inputs()), jvp(expected, _inputs(), _inputs()), 1e-7)


def test_frozen_params_are_arguments():
    def best_y(x):
        params = {**_start(), "x": x, "count": torch.tensor(3)}
        found = fo.minimize(rosenbrock, params, tx=fo.chain(fo.freeze(fo.glob("x")), fo.lbfgs()))
        assert found.converged and found.params["x"] == x and found.params["count"] == 3
        return found.params["y"]

    close(grad(best_y)(torch.tensor(3.0)), torch.tensor(6.0))


def test_the_start_has_no_derivative_and_a_closed_over_tensor_has():
    start, a = (
        fo.tree.map(torch.Tensor.requires_grad_, _start()),
        torch.tensor(2.0).requires_grad_(),
    )
    fo.minimize(lambda w: rosenbrock(w, a), start, tol=1e-9).params["y"].backward()
    assert start["x"].grad is None
    close(a.grad, torch.tensor(4.0), 1e-7)


def test_it_may_be_the_loss_of_another():
    def outer(a):
        return (fo.minimize(lambda w, a: (w - 2 * a).cosh(), torch.zeros(()), (a,)).params - 1) ** 2

    close(fo.minimize(outer, torch.tensor(0.0), tol=1e-5).params, torch.tensor(0.5), 1e-5)


def test_it_stops_where_rounding_leaves_no_progress():
    found = fo.minimize(ridge_loss, torch.zeros(3), _inputs(), tol=0)
    assert not found.converged and found.steps < 50


@pytest.mark.parametrize("field", ["params", "value"])
def test_the_derivative_of_an_unfinished_run_is_refused(field):
    y, x, penalty = _inputs()
    found = fo.minimize(ridge_loss, torch.zeros(3), (y, x, penalty.requires_grad_()), max_steps=1)
    assert found.steps == 1 and not found.converged
    with pytest.raises(RuntimeError, match="has not converged"):
        getattr(found, field).sum().backward()


def test_aux_is_taken_at_the_minimum_and_has_its_derivative():
    def loss(w, a):
        return (w - a).square(), {"cube": w**3}

    def cube(a):
        found, aux = fo.minimize(loss, torch.zeros(()), (a,), has_aux=True)
        return aux["cube"], found.converged

    slopes, converged = vmap(grad(cube, has_aux=True))(torch.tensor([1.0, 2.0]))
    close(slopes, torch.tensor([3.0, 12.0]))
    assert converged.all()


def test_leaves_of_any_kind_and_order_are_trained_and_do_not_share_memory():
    class Weights(typing.NamedTuple):
        z: torch.Tensor
        frozen: torch.Tensor
        a: torch.Tensor

    def loss(w):
        return (w.z - 1j).abs().square().sum() + (w.a - w.frozen).square().sum()

    start = Weights(
        torch.ones(2, dtype=torch.complex128), torch.tensor(3.0), torch.zeros(1).float()
    )
    found = fo.minimize(loss, start, tx=fo.chain(fo.freeze(fo.glob("frozen")), fo.lbfgs()))
    assert found.converged
    close(found.params, Weights(start.z * 1j, start.frozen, start.a + 3), 1e-5)
    assert len({x.untyped_storage().data_ptr() for x in (*found.params, *start)}) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": "1e-3"}, "Convert text"),
        ({"tx": fo.lbfgs}, "Call it"),
        ({"args": torch.ones(1)}, "tuple of arguments"),
        ({"loss": torch.sin}, "one real number"),
        ({"params": torch.zeros(2, dtype=torch.int64)}, "nothing to train"),
        ({"has_aux": True}, r"\(value, aux\)"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        fo.minimize(**{"loss": torch.sum, "params": torch.zeros(2), **options})
