"""1,000 curve fits at once, against a loop over SciPy and against Optimistix."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import functorch_optim as fo

from .timing import Ratio, compare

CURVES = 1000
POINTS = 100
TIMES = torch.linspace(0, 5, POINTS, dtype=torch.float64)
START = torch.tensor([1.0, 1.0, 0.0], dtype=torch.float64)
TOL = 1e-8  # It is SciPy's default. Ours runs with its own, which is stricter.

Fit = Callable[[], Any]


def _residual(exp: Any, times: Any) -> Callable[[Any, Any], Any]:
    return lambda w, y: w[0] * exp(-w[1] * times) + w[2] - y


def _curves() -> Tensor:
    torch.manual_seed(0)
    height, rate, floor = torch.rand(3, CURVES, 1, dtype=torch.float64)
    clean = (1 + 2 * height) * torch.exp(-(0.5 + 1.5 * rate) * TIMES) + floor
    return clean + 0.05 * torch.randn_like(clean)


def _ours(curves: Tensor, device: str) -> Fit:
    residual = _residual(torch.exp, TIMES.to(device))
    start = START.to(device)
    curves = curves.to(device)
    fit_all = torch.func.vmap(lambda y: fo.least_squares(residual, start, (y,)).params)
    return lambda: fit_all(curves)


def _scipy(curves: Tensor, method: str) -> Fit:
    from scipy.optimize import least_squares

    residual = _residual(np.exp, TIMES.numpy())

    def fit(y: np.ndarray) -> np.ndarray:
        return least_squares(residual, START.numpy(), method=method, args=(y,)).x

    return lambda: np.stack(list(map(fit, curves.numpy())))


def _optimistix(curves: Tensor) -> Fit:
    import jax
    import optimistix

    with jax.enable_x64():
        residual = _residual(jax.numpy.exp, jax.numpy.array(TIMES.numpy()))
        start = jax.numpy.array(START.numpy())
        ys = jax.numpy.array(curves.numpy())
    solver = optimistix.LevenbergMarquardt(rtol=TOL, atol=TOL)

    def fit(y: Any) -> Any:
        return optimistix.least_squares(residual, solver, start, y, throw=False).value

    fit_all = jax.jit(jax.vmap(fit))

    def run() -> Any:
        with jax.enable_x64():
            return jax.block_until_ready(fit_all(ys))

    return run


def compared(device: str, budget: float) -> Iterator[tuple[str, float, Ratio]]:
    """Each peer, the largest gap between its weights and ours, and its time over ours."""
    curves = _curves()
    ours = _ours(curves, device)
    peers = {
        "a loop over SciPy's least_squares": _scipy(curves, "trf"),
        'the same with method="lm"': _scipy(curves, "lm"),
        "Optimistix under jit and vmap": _optimistix(curves),
    }
    for name, peer in peers.items():
        gap = float(np.abs(np.asarray(peer()) - ours().cpu().numpy()).max())
        yield name, gap, compare(ours, peer, device, budget, warm_ups=1, least=5)
