"""Implicit derivatives against closed forms and finite differences, in float64."""

import functools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

import functorch_optim as fo

from ..support import close, random_params
from .test_unroll import SECOND, TRANSFORMS

pytestmark = pytest.mark.usefixtures("float64")


def _inputs():
    return *random_params({"y": (5,), "x": (5, 3)}).values(), torch.tensor(0.5)


def ridge_loss(w, y, x, penalty):
    return (x @ w - y).square().sum() + penalty * w.square().sum()


def ridge(start, y, x, penalty):
    """torch's own `solve` has wrong second derivatives in forward mode."""
    return torch.linalg.inv(x.T @ x + penalty * torch.eye(3)) @ (x.T @ y)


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


def ridge_residual(w, y, x, penalty):
    return x @ w - y, penalty.sqrt() * w


def _by_conjugate_gradients(start, y, x, penalty):
    return fo.solve_cg(lambda w: x.T @ (x @ w) + penalty * w, x.T @ y, start=start + 1)


def _descent(w, *args):
    return w - 0.05 * grad(ridge_loss)(w, *args)


SOLVERS = {
    "root": fo.custom_root(grad(ridge_loss))(ridge),
    "numpy": fo.custom_root(grad(ridge_loss), solve=fo.solve_cg)(in_numpy),
    "fixed point": fo.custom_fixed_point(_descent)(ridge),
    "minimize": lambda start, *args: fo.minimize(ridge_loss, start, args).params,
    "least squares": lambda start, *args: fo.least_squares(ridge_residual, start, args).params,
    "linear solve": _by_conjugate_gradients,
}


def _of_solution(solver):
    return lambda *args: solver(torch.zeros(3), *args).sin().sum()


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("name", SOLVERS)
def test_ridge_regression_has_the_derivatives_of_its_closed_form(name, transform):
    found, expected = (transform(_of_solution(f), *_inputs()) for f in (SOLVERS[name], ridge))
    close(found, expected, 1e-9)


def _sum_of_squares(*args):
    return fo.least_squares(ridge_residual, torch.zeros(3), args).value


def _over_penalties(transform):
    """It gives `transform` a function of the penalty, and several penalties."""
    return lambda f, y, x, penalty: transform(functools.partial(f, y, x), penalty + y**2)


NESTED = {
    **SECOND,
    "vmap of hessian": _over_penalties(lambda f, p: vmap(hessian(f))(p)),
    "hessian of vmap": _over_penalties(lambda f, p: hessian(vmap(f))(p)),
    "jacfwd twice, of vmap": _over_penalties(lambda f, p: jacfwd(jacfwd(vmap(f)))(p)),
    "a pullback of vmap": _over_penalties(lambda f, p: vjp(vmap(f), p)[1](p)),
    "jacrev of two vmaps": _over_penalties(lambda f, p: jacrev(vmap(vmap(f), 1))(p[:4].view(2, 2))),
    "grad of vmap of grad": _over_penalties(lambda f, p: grad(lambda p: vmap(grad(f))(p) @ p)(p)),
    "grad without gradients": lambda f, *x: torch.no_grad()(grad(f, (0, 1, 2)))(*x),
}


@pytest.mark.parametrize("transform", NESTED.values(), ids=NESTED)
@pytest.mark.parametrize("name", ["root", "least squares", "linear solve", "value"])
def test_second_derivatives_and_nested_transforms_have_their_closed_forms(name, transform):
    found = _sum_of_squares if name == "value" else _of_solution(SOLVERS[name])
    expected = _of_solution(ridge)
    if name == "value":
        expected = lambda *args: ridge_loss(ridge(None, *args), *args)  # noqa: E731
    close(transform(found, *_inputs()), transform(expected, *_inputs()), 1e-8)


cube_root = fo.custom_root(lambda x, a: x**3 - a)(lambda _, a: a ** (1 / 3))


def test_the_second_derivative_of_a_nonlinear_root_agrees_with_finite_differences():
    a = torch.tensor([2.0, 5.0], requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda a: cube_root(None, a), [a], check_fwd_over_rev=True)
    close(hessian(cube_root, 1)(None, a[0]), -2 / 9 * a[0] ** (-5 / 3))


@pytest.mark.parametrize("outer", [grad, jacfwd])
@pytest.mark.parametrize("middle", [grad, jacfwd])
@pytest.mark.parametrize("inner", [grad, jacfwd])
def test_a_third_derivative_is_refused(outer, middle, inner):
    def value(a):
        return fo.least_squares(lambda x: (x**2 - a, x), torch.ones(())).value

    for function in (functools.partial(cube_root, None), value):
        with pytest.raises(NotImplementedError, match="third derivative"):
            outer(middle(inner(function)))(torch.tensor(2.0))


@pytest.mark.parametrize("name", ["backward", "grad", "jvp", "vmap of grad", "backward of vmap"])
def test_a_first_derivative_takes_one_solve(name):
    solves = []

    def solve(matvec, b):
        solves.append(1)
        return fo.solve_cg(matvec, b)

    solver = fo.custom_root(grad(ridge_loss), solve=solve)(ridge)
    TRANSFORMS[name](_of_solution(solver), *_inputs())
    assert len(solves) == 1


@pytest.mark.parametrize("name", ["backward", "jvp", "backward of vmap"])
def test_a_solve_of_ones_own_may_form_the_matrix(name):
    def solve(matvec, b):
        return torch.linalg.solve(jacrev(matvec)(b), b)

    solver = fo.custom_root(grad(ridge_loss), solve=solve)(ridge)
    close(*[TRANSFORMS[name](_of_solution(f), *_inputs()) for f in (solver, ridge)])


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


def test_the_backward_pass_calls_no_equation():
    b = torch.tensor(1.0, requires_grad=True)
    calls = []
    total = 0
    for a in (2.0, 4.0):

        def equation(x):
            calls.append(a)  # noqa: B023
            return a * x - b**2  # noqa: B023

        total += fo.custom_root(equation)(lambda _: b**2 / a)(None)  # noqa: B023
    calls.clear()
    (first,) = torch.autograd.grad(total, b, create_graph=True)
    close([first, *torch.autograd.grad(first, b)], [torch.tensor(1.5)] * 2)
    assert not calls


def test_an_equation_keeps_its_attention_kernel():
    keys = torch.eye(2)[None, None]

    def loss(w, pull):
        attended = nn.functional.scaled_dot_product_attention(w, keys, keys)
        return pull * attended[..., 0].sum() + w.square().sum()

    def descend(w, pull):
        for _ in range(60):
            w = w - 0.4 * grad(loss)(w, pull)
        return w

    pull = torch.tensor(1.0, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        ends = [solver(0 * keys, pull) for solver in (descend, fo.custom_root(grad(loss))(descend))]
    ends.append(fo.minimize(loss, 0 * keys, (pull,)).params)
    slopes = [torch.autograd.grad(end[0, 0, 0, 0], pull) for end in ends]
    close(slopes[1:], slopes[:1] * 2)


def test_each_call_of_the_equation_has_the_same_random_draws():
    def layer(z, x):
        return nn.functional.dropout(z, 0.5) / 4 + x

    def iterate(z, x):
        for _ in range(60):
            with torch.random.fork_rng():
                z = layer(z, x)
        return z

    x = torch.ones(20, requires_grad=True)
    z = fo.custom_fixed_point(layer)(iterate)(torch.zeros(20), x)
    assert len(z.unique()) == 2
    close(torch.autograd.grad(z.sum(), x)[0], z.detach())


class Equilibrium(nn.Module):
    def __init__(self, is_implicit, dtype=None):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(6, 6, dtype=dtype)
        self.is_implicit = is_implicit

    def cell(self, z, x):
        return (self.linear(z) / 2 + x).tanh()

    def iterate(self, z, x):
        for _ in range(40):
            z = self.cell(z, x)
        return z

    def forward(self, x):
        solver = (
            fo.custom_fixed_point(self.cell)(self.iterate) if self.is_implicit else self.iterate
        )
        return solver(torch.zeros_like(x), x)


ENSEMBLES = {
    "grad": lambda loss, params: grad(loss)(fo.tree.map(lambda w: w[0], params)),
    "vmap of grad": lambda loss, params: vmap(grad(loss))(params),
    "grad of vmap": lambda loss, params: grad(lambda w: vmap(loss)(w).prod())(params),
}


@pytest.mark.parametrize("transform", ENSEMBLES.values(), ids=ENSEMBLES)
def test_a_layer_trains_through_functional_call(transform):
    params = fo.tree.scale(0.3, random_params({"linear.weight": (3, 6, 6), "linear.bias": (3, 6)}))
    x = torch.randn(4, 6)

    def gradients(layer):
        return transform(lambda w: functional_call(layer, w, x).square().mean(), params)

    close(gradients(Equilibrium(True)), gradients(Equilibrium(False)))


@pytest.mark.parametrize(("dtype", "tol"), [(torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
def test_a_layer_trains_under_autocast_and_a_scaler(dtype, tol):
    def trained(layer):
        optimizer = torch.optim.SGD(layer.parameters(), 0.3)
        scaler = torch.amp.GradScaler("cpu", 2.0**24, backoff_factor=1 / 16)
        x = torch.randn(4, 6, dtype=torch.float32)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype):
                loss = nn.functional.linear(layer(x), x).float().square().mean() / 4
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return list(layer.parameters()), scaler.get_scale()

    found, scale = trained(Equilibrium(True, torch.float32))
    expected, expected_scale = trained(Equilibrium(False, torch.float32))
    assert scale == expected_scale and (scale < 2**24) == (dtype is torch.float16)
    close(found, expected, tol)


def _newton(x, a):
    for _ in range(6):
        x = (x + a / x) / 2
    return x


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize("transform", [grad, jacfwd])
def test_a_point_that_is_no_root_has_no_derivative(transform, scale):
    root = functools.partial(
        fo.custom_root(lambda x, a: scale * (x * x - a))(_newton), torch.ones(())
    )
    far = torch.tensor(1e4)
    assert root(far.clone().requires_grad_()) > 150
    with pytest.raises(RuntimeError, match="no root of its equation"):
        transform(root)(far)
    slopes = vmap(transform(root))(torch.tensor([4.0, 1e4, torch.nan, 9.0]))
    assert slopes.isnan().tolist() == [False, True, True, False]
    close(slopes[[0, 3]], torch.tensor([1 / 4, 1 / 6]))


def test_tol_says_what_counts_as_a_root():
    def slope(tol):
        root = fo.custom_root(lambda x, a: x - a, tol=tol)(lambda _, a: a + 0.5)
        return grad(root, 1)(None, torch.tensor(1.0))

    assert slope(0.6) == slope(math.inf) == 1
    with pytest.raises(RuntimeError, match="no root"):
        slope(0.4)


def test_a_root_at_zero_counts_as_found():
    root = fo.custom_fixed_point(lambda x, a: x / 2 + a)(lambda x, a: x * 2.0**-20 + 2 * a)
    assert grad(root, 1)(torch.ones(()), torch.zeros(())) == 2


def test_a_singular_member_does_not_take_the_derivatives_of_the_others():
    root = fo.custom_root(
        lambda x, k, b: k * x - b, solve=functools.partial(fo.solve_cg, max_steps=5)
    )
    slope = grad(root(lambda x, k, b: x), 2)
    found = vmap(slope, (None, 0, None))(torch.zeros(()), torch.tensor([0.0, 4.0]), torch.zeros(()))
    assert found[0].isnan() and found[1] == 0.25


def test_a_method_is_refused_with_the_fix():
    class Layer:
        @fo.custom_root(lambda x: x)
        def solve(self, start):
            return start

    with pytest.raises(TypeError, match="Decorate the bound methods"):
        Layer().solve(torch.zeros(()))


@pytest.mark.parametrize(
    ("decorator", "solver", "options", "message"),
    [
        (fo.custom_root(lambda x: x[:1]), lambda x: x, {}, "has shape"),
        (fo.custom_root(lambda x: x), lambda x: (x, torch.tensor(3)), {}, "has_aux=True"),
        (fo.custom_root(lambda x: x, has_aux=True), lambda x: x, {}, "solution, aux"),
        (fo.custom_root(abs), lambda x, a: x, {"a": torch.ones(1).requires_grad_()}, "by position"),
        (fo.custom_root(lambda x, k=1: x), lambda x, k: x, {"k": 2}, "takes 'k' too"),
        (fo.custom_fixed_point(lambda x, k=1: x), lambda x, k: x, {"k": 2}, "takes 'k' too"),
    ],
)
def test_bad_input_names_its_cause(decorator, solver, options, message):
    with pytest.raises(ValueError, match=message):
        decorator(solver)(torch.zeros(2), **options)
