"""`bounds=` against SciPy, closed forms and finite differences, in float64."""

import numpy as np
import pytest
import scipy.optimize
import torch
from torch.func import grad_and_value, jacfwd, jacrev, vmap

import functorch_optim as fo

from ..support import close
from .test_convergence import by_minimize, each_solver

pytestmark = pytest.mark.usefixtures("float64")


def valley(w):
    return torch.cat([10 * (w[1:] - w[:-1] ** 2), 1 - w[:-1]])


def box_problem():
    q = torch.linalg.qr(torch.randn(30, 30))[0]
    a = q * torch.logspace(0, -1.5, 30) @ q.T
    return a, a @ torch.randn(30) * 2


@each_solver
@pytest.mark.parametrize("bounds", [(-1, 1), (0, None), (None, 0.5)])
def test_a_linear_problem_has_scipys_solution_and_is_never_called_outside(solver, bounds):
    a, y = box_problem()
    lower = -np.inf if bounds[0] is None else bounds[0]
    upper = np.inf if bounds[1] is None else bounds[1]

    def residual(w):
        assert lower <= w.min() and w.max() <= upper
        return a @ w - y

    found = solver(residual, torch.full((30,), 5.0), bounds=bounds)
    expected = scipy.optimize.lsq_linear(a, y, (lower, upper), method="bvls", tol=1e-14)
    assert found.converged and 3 < np.count_nonzero(expected.active_mask) < 30
    close(found.params, torch.from_numpy(expected.x), 1e-7)


@pytest.mark.parametrize("name", ["box", "valley"])
def test_it_takes_about_as_many_steps_as_lbfgsb(name):
    a, y = box_problem()
    residual = valley if name == "valley" else lambda w: a @ w - y
    start = torch.full((30,), -1.0)

    def value_and_gradient(w):
        gradient, value = grad_and_value(lambda w: residual(w).square().sum())(torch.from_numpy(w))
        return value.item(), gradient.numpy()

    options = {"jac": True, "bounds": [(-1.5, 0.8)] * 30, "options": {"ftol": 0, "gtol": 1e-6}}
    expected = scipy.optimize.minimize(value_and_gradient, start, method="L-BFGS-B", **options)
    found = by_minimize(residual, start, bounds=(-1.5, 0.8), tol=1e-6)
    assert found.converged and found.steps <= 1.5 * expected.nit
    close(found.params, torch.from_numpy(expected.x), 1e-3)


def test_a_chain_without_a_search_is_projected():
    target = torch.tensor([-2.0, 0.5, 2.0])
    tx = fo.sgd(0.2, momentum=0.3)
    found = by_minimize(lambda w: w - target, torch.zeros(3), bounds=(0, 1), tx=tx)
    assert found.converged
    close(found.params, target.clamp(0, 1), 1e-8)


@each_solver
@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_a_weight_at_a_bound_follows_that_bound_alone(solver, jacobian):
    def residual(w, y):
        return torch.stack([w[0] - y[0], w[1] - w[0] * y[1]])

    def fit(y, upper):
        found = solver(residual, torch.zeros(2), (y,), bounds=(None, upper))
        return found.params, found.value

    def expected(y, upper):
        return torch.stack([upper[0], upper[0] * y[1]]), (upper[0] - y[0]) ** 2

    inputs = torch.tensor([3.0, 2.0]), torch.tensor([1.0, 10.0])
    close(jacobian(fit, (0, 1))(*inputs), jacobian(expected, (0, 1))(*inputs), 1e-8)


@each_solver
def test_derivatives_agree_with_finite_differences(solver):
    a = torch.randn(8, 5)

    def fit(y):
        return solver(lambda w: a @ w.sinh() - y, torch.zeros(5), bounds=(0, None)).params

    y = torch.randn(8, requires_grad=True)
    assert 0 < fit(y).count_nonzero() < 5
    assert torch.autograd.gradcheck(fit, [y], eps=1e-4, fast_mode=True)


@each_solver
def test_a_side_may_be_a_tree_with_gaps_and_may_differ_by_member(solver):
    def fit(upper):
        start = {"a": torch.zeros(2), "b": [torch.zeros(()), torch.zeros(())], "c": torch.zeros(())}
        bounds = {"a": None, "b": None, "c": 7.0}, {"a": upper, "b": [None, 1], "c": 7.0}
        return solver(lambda w: torch.hstack([w["a"], *w["b"], w["c"]]) - 3, start, bounds=bounds)

    found = vmap(fit)(torch.tensor([[2.0, 5.0], [torch.inf, -1.0]]))
    ones = torch.ones(2)
    expected = {"a": torch.tensor([[2.0, 3.0], [3.0, -1.0]]), "b": [3 * ones, ones], "c": 7 * ones}
    assert found.converged.all()
    close(found.params, expected, 1e-8)


@each_solver
@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        (0, "the pair"),
        ((1, 0), "no value"),
        ((torch.nan, None), "no value"),
        (((0, 2), (-1, 1)), "not one pair for each weight"),
        (("0", None), "must be None, a number"),
        ((torch.zeros(3), None), r"shape \(2,\)"),
    ],
)
def test_bad_bounds_name_their_cause(solver, bounds, message):
    with pytest.raises(ValueError, match=message):
        solver(torch.sin, torch.zeros(2), bounds=bounds)
