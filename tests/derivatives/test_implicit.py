"""Implicit derivatives against closed forms and finite differences, in float64."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import grad, jvp, vmap

import functorch_optim as fo

from ..support import close, random_params
from .test_unroll import SECOND, TRANSFORMS

pytestmark = pytest.mark.usefixtures("float64")


def _inputs():
    return *random_params({"y": (5,), "x": (5, 3)}).values(), torch.tensor(0.5)


def ridge_loss(w, y, x, penalty):
    return (x @ w - y).square().sum() + penalty * w.square().sum()


def ridge(start, y, x, penalty):
    return torch.linalg.solve(x.T @ x + penalty * torch.eye(3), x.T @ y)


def in_numpy(start, y, x, penalty):
    x, y = x.numpy(), y.numpy()
    return torch.from_numpy(np.linalg.solve(x.T @ x + float(penalty) * np.eye(3), x.T @ y))


def with_torchs_optimizer(start, *args):
    optimizer = torch.optim.SGD([start.requires_grad_()], 0.03, momentum=0.6)
    while start.grad is None or start.grad.norm() > 1e-12:
        optimizer.zero_grad()
        ridge_loss(start, *args).backward()
        optimizer.step()
    return start


def _descent(w, *args):
    return w - 0.05 * grad(ridge_loss)(w, *args)


SOLVERS = {
    "root": fo.custom_root(grad(ridge_loss))(ridge),
    "numpy": fo.custom_root(grad(ridge_loss), solve=fo.solve_cg)(in_numpy),
    "fixed point": fo.custom_fixed_point(_descent)(ridge),
    "minimize": lambda start, *args: fo.minimize(ridge_loss, start, args, tol=1e-8).params,
}


def _of_solution(solver):
    return lambda *args: solver(torch.zeros(3), *args).sin().sum()


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("name", SOLVERS)
def test_ridge_regression_has_the_derivatives_of_its_closed_form(name, transform):
    found, expected = (transform(_of_solution(f), *_inputs()) for f in (SOLVERS[name], ridge))
    close(found, expected, 1e-7 if name == "minimize" else 1e-9)


@pytest.mark.parametrize("transform", SECOND.values(), ids=SECOND)
@pytest.mark.parametrize("of", ["solution", "value"])
def test_a_second_derivative_is_refused(of, transform):
    def value(*args):
        return fo.minimize(ridge_loss, torch.zeros(3), args).value

    with pytest.raises(NotImplementedError, match="second derivative"):
        transform(value if of == "value" else _of_solution(SOLVERS["root"]), *_inputs())


@pytest.mark.parametrize("name", ["backward", "vmap of grad"])
def test_a_solver_may_train_its_start_in_place(name):
    start, transform = torch.zeros(3), TRANSFORMS[name]
    solver = fo.custom_root(grad(ridge_loss))(with_torchs_optimizer)
    found = transform(lambda *args: solver(start, *args).sin().sum(), *_inputs())
    close(found, transform(_of_solution(ridge), *_inputs()))
    assert not start.any() and not start.requires_grad


@pytest.mark.parametrize("solve", [fo.solve_gmres, fo.solve_neumann])
def test_an_equilibrium_layer_trains_the_module_that_it_closes_over(solve):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)

    def fn(z, x):
        return {"z": (layer(z["z"]) / 2 + x).tanh()}

    def iterate(z, x, *, steps):
        for _ in range(steps):
            z = fn(z, x)
        return z

    def gradients(solver):
        z = solver({"z": torch.zeros(2, 4)}, x, steps=60)["z"]
        return torch.autograd.grad(z.exp().sum(), [x, *layer.parameters()])

    close(gradients(fo.custom_fixed_point(fn, solve=solve)(iterate)), gradients(iterate))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_the_default_solver_is_right_for_a_game(dtype):
    solver = fo.custom_root(lambda x, m, b: (m - m.T) @ x - b, has_aux=True)(
        lambda _, m, b: (torch.linalg.solve(m - m.T, b), "aux")
    )
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((4, 4), (4,))]
    assert solver(None, *inputs)[1] == "aux"
    assert torch.autograd.gradcheck(
        lambda *args: solver(None, *args)[0], inputs, check_forward_ad=True, fast_mode=True
    )


def test_a_transform_may_be_closed_over():
    def root(a):
        twice = 2 * a
        return fo.custom_root(lambda x: x * x - twice)(lambda _: twice.sqrt())(None)

    a = torch.tensor([2.0, 8.0])
    close(vmap(grad(root))(a), (2 * a).rsqrt())
    close(grad(lambda a: vmap(root)(a).sum())(a), (2 * a).rsqrt())
    close(jvp(root, (a,), (torch.ones(2),))[1], (2 * a).rsqrt())


def test_a_linear_solve_that_has_not_converged_raises():
    decorate = fo.custom_root(grad(ridge_loss), solve=functools.partial(fo.solve_cg, max_steps=1))
    with pytest.raises(torch.linalg.LinAlgError, match="did not converge"):
        grad(_of_solution(decorate(ridge)))(*_inputs())


def test_an_equation_that_has_changed_by_the_backward_pass_is_refused():
    b, total = torch.tensor(1.0, requires_grad=True), 0
    for a in (2.0, 3.0):
        total += fo.custom_root(lambda x, b: a * x - b)(lambda _, b: b / a)(None, b)  # noqa: B023
    with pytest.raises(RuntimeError, match="got another result"):
        total.backward()


@pytest.mark.parametrize(
    ("decorator", "solver", "options", "message"),
    [
        (fo.custom_root(lambda x: x[:1]), lambda x: x, {}, "has shape"),
        (fo.custom_root(lambda x: x), lambda x: (x, torch.tensor(3)), {}, "has_aux=True"),
        (fo.custom_root(lambda x: x, has_aux=True), lambda x: x, {}, "solution, aux"),
        (fo.custom_root(abs), lambda x, a: x, {"a": torch.ones(1).requires_grad_()}, "by position"),
    ],
)
def test_bad_input_names_its_cause(decorator, solver, options, message):
    with pytest.raises(ValueError, match=message):
        decorator(solver)(torch.zeros(2), **options)
