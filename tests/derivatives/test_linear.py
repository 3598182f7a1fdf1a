"""The matrix-free solvers against `torch.linalg.solve`."""

import functools

import pytest
import torch
from torch.func import jacfwd, jacrev, vmap

import functorch_optim as fo

from ..support import close

SOLVERS = {
    "gmres": fo.solve_gmres,
    "restarted": functools.partial(fo.solve_gmres, restart=3),
    "cg": fo.solve_cg,
    "neumann": functools.partial(fo.solve_neumann, scale=0.4),
}
each_solver = pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)


def _definite(size=7, dtype=torch.float64, least=0.5):
    q = torch.linalg.qr(torch.randn(size, size, dtype=dtype))[0]
    return q * torch.linspace(least, 3, size).to(dtype) @ q.mH


@each_solver
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("scale", [1.0, 1e-200, 1e200])
def test_it_solves_over_a_tree_at_any_scale(solve, dtype, scale):
    def as_tree(x):
        return {"a": x[:6].view(2, 3), "b": [x[6]]}

    def matvec(tree):
        return as_tree(a @ torch.cat([tree["a"].flatten(), tree["b"][0][None]]))

    a, b = _definite(dtype=dtype), torch.randn(7, dtype=dtype)
    found = fo.tree.scale(1 / scale, solve(matvec, as_tree(b * scale)))
    close(found, as_tree(torch.linalg.solve(a, b)))


@pytest.mark.parametrize("kind", ["random", "skew", "shift", "identity"])
def test_gmres_solves_what_is_not_symmetric(kind):
    m, eye = torch.randn(8, 8, dtype=torch.float64), torch.eye(8, dtype=torch.float64)
    a = {"random": m, "skew": m - m.T, "shift": eye.roll(1, 0), "identity": eye}[kind]
    close(fo.solve_gmres(a.mv, eye[0]), torch.linalg.solve(a, eye[0]))


@each_solver
def test_each_member_of_a_vmap_stops_by_itself(solve):
    a = torch.stack([_definite(), torch.eye(7, dtype=torch.float64) * 2.5, _definite(least=2)])
    b = torch.randn(3, 7, dtype=torch.float64)
    b[2] = 0
    close(vmap(lambda a, b: solve(a.mv, b))(a, b), torch.linalg.solve(a, b))


@pytest.mark.parametrize("solve", [fo.solve_gmres, fo.solve_cg])
def test_float32_reaches_its_default_tolerance_on_a_hard_system(solve):
    a, b = _definite(200, least=3e-3), torch.randn(200, dtype=torch.float64)
    found, expected = solve(a.float().mv, b.float()), torch.linalg.solve(a, b)
    assert (found - expected).norm() < 1e-3 * expected.norm()


@each_solver
@pytest.mark.parametrize("fault", ["few steps", "singular", "nan", "one member"])
def test_a_solve_that_has_not_converged_raises(solve, fault):
    a, b = _definite(), torch.ones(7, dtype=torch.float64)
    a[0] *= {"singular": 0, "nan": torch.nan}.get(fault, 1)
    solve = functools.partial(solve, a.mv, max_steps=50 if fault == "singular" else 2)
    run = (lambda b: vmap(solve)(torch.stack([0 * b, b]))) if fault == "one member" else solve
    with pytest.raises(torch.linalg.LinAlgError, match="did not converge"):
        run(b)
    assert solve(b, check=False).shape == b.shape


def test_conjugate_gradients_refuse_a_rotation():
    with pytest.raises(torch.linalg.LinAlgError, match=r"use fo\.solve_gmres"):
        fo.solve_cg(torch.tensor([[0.1, -1.0], [1.0, 0.1]]).mv, torch.ones(2), max_steps=50)


def test_a_series_that_is_cut_short_has_just_its_first_terms():
    a, b = _definite(), torch.randn(7, dtype=torch.float64)
    terms = [(torch.eye(7) - 0.1 * a).matrix_power(k) @ b for k in range(4)]
    close(fo.solve_neumann(a.mv, b, scale=0.1, max_steps=4, check=False), 0.1 * sum(terms))


@each_solver
def test_a_good_start_and_a_good_preconditioner_save_steps(solve):
    a = _definite()
    b = torch.randn(7, dtype=torch.float64)
    expected = torch.linalg.solve(a, b)
    close(solve(a.mv, b, start=expected, max_steps=1), expected)
    close(solve(a.mv, b, start=torch.ones_like(b)), expected)
    sizes = torch.logspace(0, 5, 7, dtype=torch.float64)
    scaled = sizes[:, None] * a * sizes
    found = solve(scaled.mv, b * sizes, preconditioner=lambda r: r / sizes**2, max_steps=300)
    close(found * sizes, expected, 1e-4)
    with pytest.raises(torch.linalg.LinAlgError):
        solve(scaled.mv, b * sizes, max_steps=6)


@each_solver
@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_a_solve_that_ends_after_one_step_has_the_whole_derivative(solve, jacobian):
    a = torch.eye(3, dtype=torch.float64) * 2.5
    b = torch.tensor([1.0, 2.0, 0.0], dtype=torch.float64)
    found = jacobian(lambda a, b: solve(a.mv, b), (0, 1))(a, b)
    close(found, jacobian(torch.linalg.solve, (0, 1))(a, b))


def test_the_derivative_has_the_transposed_preconditioner():
    def solution(a, b):
        return fo.solve_gmres(a.mv, b, preconditioner=a.detach().inverse().mv, max_steps=1)

    a = torch.randn(2, 5, 5, dtype=torch.float64)
    b = torch.randn(2, 5, dtype=torch.float64)
    found = jacrev(vmap(solution), (0, 1))(a, b)
    close(found, jacrev(vmap(torch.linalg.solve), (0, 1))(a, b), 1e-8)


def test_a_solve_that_is_cut_short_has_no_derivative():
    b = torch.ones(7, dtype=torch.float64, requires_grad=True)
    rough = fo.solve_cg(_definite().mv, b, max_steps=2, check=False)
    with pytest.raises(RuntimeError, match="solve_cg has not converged"):
        rough.sum().backward()


def test_a_map_without_a_graph_solves_but_has_no_derivative():
    w = torch.ones(2, requires_grad=True)
    (gradient,) = torch.autograd.grad(w.pow(4).sum(), w, create_graph=True)
    step = fo.solve_cg(
        lambda v: torch.autograd.grad(gradient, w, v, retain_graph=True)[0], gradient
    )
    close(step, torch.full((2,), 1 / 3), 1e-6)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        step.sum().backward()


@each_solver
def test_an_overflow_passes_through(solve):
    assert solve(lambda x: 2 * x, torch.tensor([1.0, torch.inf])).isnan().all()
