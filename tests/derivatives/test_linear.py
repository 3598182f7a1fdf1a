"""The matrix-free solvers against `torch.linalg.solve`."""

import functools

import pytest
import torch
from torch.func import vmap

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
