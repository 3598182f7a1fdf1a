"""`least_squares` against SciPy and finite differences."""

import numpy as np
import pytest
import scipy.optimize
import torch
from torch.func import vmap

import functorch_optim as fo

from ..support import close

pytestmark = pytest.mark.usefixtures("float64")
each_way = pytest.mark.parametrize("dense", [True, False], ids=["dense", "matrix-free"])
EXACT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "x_scale": "jac"}


def decay(w, y):
    """Its weights' sizes differ by a factor of a million."""
    return w[0] * torch.exp(-w[1] * torch.linspace(0, 4000, y.shape[-1])) + w[2] - y


def noisy(*members, rows=12):
    clean = decay(torch.tensor([1e3, 1e-3, 50.0]), torch.zeros(rows))
    return clean + 40 * torch.randn(*members, rows)


def start():
    return torch.tensor([300.0, 3e-4, 0.0])


def by_scipy(residual, first, *args):
    def jacobian(w):
        return torch.func.jacrev(residual)(torch.from_numpy(w), *args).numpy()

    found = scipy.optimize.least_squares(
        lambda w: residual(torch.from_numpy(w), *args).numpy(), first.numpy(), jacobian, **EXACT
    )
    return torch.from_numpy(found.x), 2 * found.cost


@each_way
def test_each_member_finds_scipys_minimum(dense):
    ys = noisy(3)
    found = vmap(lambda y: fo.least_squares(decay, start(), (y,), dense=dense))(ys)
    assert found.converged.all() and found.steps.max() < 40
    for y, params, value in zip(ys, found.params, found.value, strict=True):
        expected, least = by_scipy(decay, start(), y)
        np.testing.assert_allclose(params, expected, rtol=1e-6)
        assert value == pytest.approx(least, rel=1e-12)


@each_way
def test_derivatives_agree_with_finite_differences_where_the_residuals_are_large(dense):
    def fit(y):
        found = fo.least_squares(decay, start(), (y,), dense=dense)
        return found.params / torch.tensor([1e3, 1e-3, 50.0]), found.value / 1e4

    y = noisy(rows=6).requires_grad_()
    assert torch.autograd.gradcheck(fit, [y], eps=1e-2, atol=1e-7, rtol=1e-4, fast_mode=True)


def test_trees_complex_numbers_and_integers_pass_through():
    def residual(w):
        return {"pair": w["z"] ** w["power"] - 2j, "rest": [w["x"] - w["z"].real]}

    first = {"z": torch.tensor(2 + 0.5j), "x": torch.zeros(2), "power": torch.tensor(2)}
    found = fo.least_squares(residual, first)
    assert found.converged and found.value < 1e-20
    close(found.params, {"z": torch.tensor(1 + 1j), "x": torch.ones(2), "power": first["power"]})


@each_way
def test_weights_that_the_data_do_not_determine_do_no_harm(dense):
    found = fo.least_squares(lambda w: (w[0] + w[1]) ** 3 - 8, torch.ones(3) / 2, dense=dense)
    assert found.converged
    close(found.params, torch.tensor([1.0, 1.0, 0.5]), 1e-8)


def test_a_step_into_nan_is_taken_back():
    found = fo.least_squares(lambda w: w.log() + 5, torch.tensor(10.0))
    assert found.converged and found.params.item() == pytest.approx(np.exp(-5), rel=1e-9)


def test_a_large_problem_never_forms_its_jacobian():
    from benchmarks.memory import peak_of

    truth = torch.rand(50_000) + 0.5
    found = []

    def blurred(w):
        return w**3 + 0.3 * w.roll(1)

    def fit():
        found.append(fo.least_squares(lambda w: blurred(w) - blurred(truth), torch.ones(50_000)))

    assert peak_of(fit, truth.device)[0] < 80 * truth.nbytes
    assert found[0].converged
    close(found[0].params, truth, 1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"residual": lambda w: 1.0}, "tree of tensors"),
        ({"residual": lambda w: w.long()}, "floating-point"),
        ({"args": torch.ones(1)}, "tuple of arguments"),
        ({"params": torch.zeros(2, dtype=torch.int64)}, "nothing to train"),
        ({"dense": "yes"}, "dense"),
        ({"max_steps": -1}, "max_steps"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        fo.least_squares(**{"residual": torch.sin, "params": torch.ones(2), **options})
