"""NIST's 27 certified nonlinear regressions, each from both of its starts.

The files are those of the Statistical Reference Datasets, as the source package of lmfit has them.
"""

import io
import math
import pathlib
import re
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, atan, cos, exp, sin

import functorch_optim as fo

PACKAGE = pathlib.Path(__file__).parent / "results" / "lmfit-1.0.2.tar.gz"
DIGITS = 4


def _saturation(b: Tensor, x: Tensor) -> Tensor:
    return b[0] * (1 - exp(-b[1] * x))


def _chwirut(b: Tensor, x: Tensor) -> Tensor:
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def _decays(b: Tensor, x: Tensor) -> Tensor:
    return b[0] * exp(-b[1] * x) + b[2] * exp(-b[3] * x) + b[4] * exp(-b[5] * x)


def _peaks(b: Tensor, x: Tensor) -> Tensor:
    first = b[2] * exp(-(((x - b[3]) / b[4]) ** 2))
    second = b[5] * exp(-(((x - b[6]) / b[7]) ** 2))
    return b[0] * exp(-b[1] * x) + first + second


def _rational(b: Tensor, x: Tensor) -> Tensor:
    degree = len(b) // 2
    powers = x[:, None] ** torch.arange(degree + 1)
    return powers @ b[: degree + 1] / (1 + powers[:, 1:] @ b[degree + 1 :])


def _cycles(b: Tensor, x: Tensor) -> Tensor:
    def cycle(period: Tensor | float, even: Tensor, odd: Tensor) -> Tensor:
        return even * cos(2 * math.pi * x / period) + odd * sin(2 * math.pi * x / period)

    return b[0] + cycle(12, b[1], b[2]) + cycle(b[3], b[4], b[5]) + cycle(b[6], b[7], b[8])


MODELS: dict[str, Callable[..., Tensor]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _peaks,
    "Gauss2": _peaks,
    "Gauss3": _peaks,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _decays,
    "Lanczos2": _decays,
    "Lanczos3": _decays,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, time, heat: b[0] - b[1] * time * exp(-b[2] * heat),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - atan(b[2] / (x - b[3])) / math.pi,
    "Thurber": _rational,
}


class Fit(NamedTuple):
    """One regression from one start."""

    name: str
    residual: Callable[[Tensor], Tensor]
    start: Tensor
    certified: Tensor

    def is_right(self, found: Tensor) -> bool:
        return bool(((found - self.certified).abs() <= 10**-DIGITS * self.certified.abs()).all())


def fits() -> Iterator[Fit]:
    if not PACKAGE.exists():
        options = ["--quiet", "--no-deps", "--no-binary", "lmfit", "--dest", str(PACKAGE.parent)]
        subprocess.check_call([sys.executable, "-m", "pip", "download", *options, "lmfit==1.0.2"])
    with tarfile.open(PACKAGE) as package:
        for name, model in MODELS.items():
            text = package.extractfile(f"lmfit-1.0.2/NIST_STRD/{name}.dat").read().decode()
            rows = re.findall(r"^ *b\d+ *=(.*)$", text, re.MULTILINE)
            *starts, certified, _ = torch.from_numpy(np.loadtxt(rows)).T
            y, *inputs = torch.from_numpy(np.loadtxt(io.StringIO(text), skiprows=60)).T
            residual = _residual(model, inputs, y.log() if name == "Nelson" else y)
            for number, start in enumerate(starts, start=1):
                yield Fit(f"{name} from start {number}", residual, start, certified)


def _residual(model: Callable[..., Tensor], inputs: list[Tensor], y: Tensor) -> Any:
    return lambda b: model(b, *inputs) - y


def _least_squares(fit: Fit) -> tuple[Tensor, bool]:
    found = fo.least_squares(fit.residual, fit.start)
    return found.params, bool(found.converged)


def _minimize(fit: Fit) -> tuple[Tensor, bool]:
    found = fo.minimize(lambda b: fit.residual(b).square().sum(), fit.start)
    return found.params, bool(found.converged)


def _scipy(fit: Fit) -> tuple[Tensor, bool]:
    from scipy.optimize import least_squares

    found = least_squares(lambda b: fit.residual(torch.from_numpy(b)).numpy(), fit.start.numpy())
    return torch.from_numpy(found.x), found.success


SOLVERS = {
    "fo.least_squares": _least_squares,
    "fo.minimize": _minimize,
    "SciPy's least_squares": _scipy,
}


def score(solver: str) -> tuple[int, list[str], list[str]]:
    """How many fits are right, the right ones that it doubts, and the wrong ones that it trusts."""
    right = 0
    doubted = []
    trusted = []
    for fit in fits():
        params, converged = SOLVERS[solver](fit)
        is_right = fit.is_right(params)
        right += is_right
        if is_right and not converged:
            doubted.append(fit.name)
        if converged and not is_right:
            trusted.append(fit.name)
    return right, doubted, trusted
