"""The verdicts of `minimize` and `least_squares`, against answers that are known."""

import math

import pytest
import torch
from torch.func import grad, vmap

import functorch_optim as fo

from ..support import close


def by_minimize(residual, start, args=(), **options):
    return fo.minimize(lambda *x: residual(*x).square().sum(), start, args, **options)


SOLVERS = {"minimize": by_minimize, "least_squares": fo.least_squares}
each_solver = pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
each_dtype = pytest.mark.parametrize(
    ("dtype", "tol"), [(torch.float32, 2e-5), (torch.float64, 1e-9)], ids=["float32", "float64"]
)


def regression(dtype, sizes=1.0, columns=5):
    x = torch.randn(100, columns, dtype=torch.float64) * sizes
    y = (x / sizes).sum(1) + torch.randn(100, dtype=torch.float64)
    x, y = x.to(dtype), y.to(dtype)
    return x, y, torch.linalg.lstsq(x.double() / sizes, y.double()).solution / sizes


@each_solver
@each_dtype
@pytest.mark.parametrize("loss_scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("size", [0.01, 100.0])
def test_the_scales_of_the_loss_and_of_the_inputs_do_not_matter(
    solver, dtype, tol, loss_scale, size
):
    x, y, expected = regression(dtype, size)
    found = solver(lambda w: loss_scale**0.5 * (x @ w - y), torch.zeros(5, dtype=dtype))
    assert found.converged
    close(found.params.double() * size, expected * size, tol)


@each_dtype
@pytest.mark.parametrize("offset", [0.0, 1e6, "to zero"])
def test_a_constant_in_the_loss_costs_no_digits(dtype, tol, offset):
    offset = 5 * math.log(5) - 5 if offset == "to zero" else offset
    found = fo.minimize(lambda w: w.exp() - 5 * w + offset, torch.zeros((), dtype=dtype))
    assert found.converged and found.params.item() == pytest.approx(math.log(5), rel=tol)


@each_solver
@each_dtype
def test_a_start_at_the_minimum_has_converged(solver, dtype, tol):
    x, y, expected = regression(dtype)
    found = solver(lambda w: x @ w - y, expected.to(dtype))
    assert found.converged and found.steps <= 35
    close(found.params.double(), expected, tol)


@each_solver
@each_dtype
@pytest.mark.parametrize("start", [0.0, 1.0])
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_a_minimum_at_zero_is_recognised(solver, dtype, tol, start, noise):
    x, y, fitted = regression(dtype)
    y = noise * (y - x @ fitted.to(dtype))
    found = solver(lambda w: x @ w - y, torch.full((5,), start, dtype=dtype))
    assert found.converged and found.params.abs().max() < tol


@each_solver
@pytest.mark.parametrize("spread", [1e2, 1e4, 1e6])
def test_badly_scaled_inputs_give_the_right_answer_or_a_doubt(solver, spread):
    sizes = torch.tensor([spread**0.5, 1.0, spread**-0.5], dtype=torch.float64)
    x, y, expected = regression(torch.float32, sizes, columns=3)
    found = solver(lambda w: x @ w - y, torch.zeros(3), max_steps=200)
    is_right = torch.allclose(found.params.double(), expected, rtol=1e-3, atol=0)
    assert bool(found.converged) == is_right
    assert is_right or (solver is by_minimize and spread > 1e2)


def test_many_weights_of_all_sizes_converge_in_float32():
    target = torch.randn(20_000)
    stiffness = torch.rand(20_000) * 10 + 1
    found = fo.minimize(lambda w: stiffness @ (w - target).square(), torch.randn(20_000))
    assert found.converged
    close(found.params, target, 1e-5)


@pytest.mark.parametrize("tx", [fo.sgd(0.05), fo.adam(0.1)], ids=["sgd", "adam"])
def test_a_chain_without_a_search_converges_too(tx):
    found = fo.minimize(lambda w: (w.exp() - 5 * w).sum(), torch.zeros(2), tx=tx)
    assert found.converged and found.steps < 400
    close(found.params, torch.full((2,), math.log(5)), 1e-4)


NO_MINIMUM = {
    "a slow chain": (lambda w: (w - 1).square(), {"tx": fo.sgd(1e-9)}),
    "a slope": (lambda w: 1e-9 * w, {}),
    "a cliff": (lambda w: -w.exp() - w, {}),
    "a slope that fades": (lambda w: -w.log(), {}),
    "a kink": (lambda w: (w - 1.3).abs() + 0.1 * w.square(), {}),
    "a divergence": (lambda w: (w - 1).cosh(), {"tx": fo.sgd(30.0)}),
    "a decay that the loss lacks": (lambda w: (w - 1) ** 2, {"tx": fo.sgd(0.1, weight_decay=1.0)}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", NO_MINIMUM)
def test_a_run_that_ends_where_the_gradient_is_not_zero_says_so(name, dtype):
    loss, options = NO_MINIMUM[name]
    found = fo.minimize(loss, torch.tensor(2.0, dtype=dtype), max_steps=100, **options)
    assert not found.converged and found.params.isfinite()


@each_solver
def test_tol_is_the_norm_of_the_gradient(solver):
    x, y, _ = regression(torch.float64)

    def residual(w):
        return x @ w.sinh() - y

    runs = [solver(residual, torch.zeros(5).double(), tol=tol) for tol in (1e4, 1.0, 1e-6)]
    norms = [grad(lambda w: residual(w).square().sum())(run.params).norm() for run in runs]
    assert all(run.converged for run in runs)
    assert 0 == runs[0].steps < runs[1].steps < runs[2].steps
    assert 1e-6 < norms[1] <= 1 and norms[2] <= 1e-6


@each_solver
def test_each_member_has_the_verdict_that_it_gets_alone(solver):
    def fit(a):
        start = torch.ones((), dtype=torch.float64)
        return solver(lambda w: (1 + w * w).rsqrt().atanh() - a, start, max_steps=25)

    targets = torch.tensor([2.0, -1.0, torch.nan, 0.5], dtype=torch.float64)
    found = vmap(fit)(targets)
    assert found.converged.tolist() == [bool(fit(a).converged) for a in targets]
    assert found.converged.tolist() == [True, False, False, True]


@each_solver
@pytest.mark.parametrize("field", ["params", "value"])
def test_a_failed_member_does_not_take_the_derivatives_of_the_others(solver, field):
    def fit(y, shared):
        found = solver(
            lambda w, y, k: torch.stack([y * k * w - 1, w]), torch.zeros(()), (y, shared)
        )
        return getattr(found, field)

    def total(shared, ys, members):
        return vmap(fit, (0, None))(ys, shared)[members].sum()

    ys = torch.tensor([torch.nan, 1.0, 2.0])
    shared = torch.tensor(3.0)
    slopes = vmap(grad(fit, 1), (0, None))(ys, shared)
    assert slopes.isnan().tolist() == [True, False, False]
    close(slopes[1], grad(fit, 1)(ys[1], shared), 1e-6)
    close(grad(total)(shared, ys, [1, 2]), slopes[1:].sum(), 1e-6)
    assert grad(total)(shared, ys, [0, 1]).isnan()
    with pytest.raises(RuntimeError, match="has not converged"):
        grad(total)(shared, ys, [0])
