"""The memory and the time of each way to differentiate through training."""

import functools
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.func import grad

import functorch_optim as fo

from .end_to_end import small_network
from .timing import Ratio, compare

VALUES = 2**18  # That is 1 MB.
ADAM_STEPS = 200
WAYS = (
    ("a plain loop", 50),
    ("unroll", 50),
    ("unroll", 1000),
    ("unroll, backward()", 1000),
    ("unroll, 50 checkpoints", 1000),
    ("jvp", 1000),
    ("minimize", 1000),
)


def _differentiate(way: str, steps: int, values: int) -> None:
    """The derivative, in the strength of a penalty, of a distance after so many Adam steps."""
    torch.manual_seed(0)
    start, target, tx = torch.randn(values), torch.randn(values), fo.adam(1e-3)

    def loss(w: Tensor, penalty: Tensor) -> Tensor:
        return (w - target).square().sum() + penalty * w.square().sum()

    def step(carry: Any, _: None, penalty: Tensor) -> Any:
        w, state = carry
        updates, state = tx.update(grad(loss)(w, penalty), state, w)
        return (w + updates, state), None

    def final(penalty: Tensor) -> Tensor:
        carry = start, tx.init(start)
        if way == "minimize":
            carry = fo.minimize(loss, start, (penalty,), tol=0.1, max_steps=steps)
        elif way == "a plain loop":
            for _ in range(steps):
                carry = step(carry, None, penalty)[0]
        else:
            stored = int(way.split()[1]) if "checkpoints" in way else None
            carry = fo.unroll(step, carry, args=(penalty,), length=steps, checkpoints=stored)[0]
        return (carry[0] - target).square().mean()

    penalty = torch.tensor(0.5)
    if way == "jvp":
        torch.func.jvp(final, (penalty,), (torch.ones(()),))
    elif "backward" in way:
        final(penalty.requires_grad_()).backward()
    else:
        grad(final)(penalty)


def megabytes_and_seconds(way: str, steps: int, is_live: bool) -> tuple[float, float]:
    """The growth of a new process's resident memory, on a CPU, and its time.

    With `is_live`, glibc gives each large block back when it is freed. That leaves only the tensors
    that are alive at once, but takes longer.
    """
    env = {**os.environ, **({"MALLOC_MMAP_THRESHOLD_": "65536"} if is_live else {})}
    command = [sys.executable, "-m", __name__, way, str(steps), str(torch.get_num_threads())]
    # A process inherits the peak of the one that starts it, so a small one stands in between.
    between = [sys.executable, "-c", "import subprocess, sys; subprocess.check_call(sys.argv[1:])"]
    megabytes, seconds = map(float, subprocess.check_output([*between, *command], env=env).split())
    return megabytes, seconds


def _through_adam(way: str, device: str) -> Callable[[], Tensor]:
    """The derivative, in the rate, of the loss after 200 Adam steps of a small network."""
    torch.manual_seed(0)
    model, inputs, targets = (part.to(device) for part in small_network())
    first = fo.detach(dict(model.named_parameters()))

    def loss(params: Any) -> Tensor:
        logits = torch.func.functional_call(model, params, inputs)
        return torch.nn.functional.cross_entropy(logits, targets)

    def step(carry: Any, _: None, lr: Tensor) -> Any:
        params, state = carry
        updates, state = fo.adam(lr).update(grad(loss)(params), state, params)
        return (fo.apply_updates(params, updates), state), None

    def final(lr: Tensor) -> Tensor:
        carry = first, fo.adam().init(first)
        if way == "a plain loop":
            for _ in range(ADAM_STEPS):
                carry = step(carry, None, lr)[0]
        else:
            compiles = "compile" in way
            carry = fo.unroll(step, carry, args=(lr,), length=ADAM_STEPS, compile=compiles)[0]
        return loss(carry[0])

    return lambda: grad(final)(torch.tensor(1e-4, device=device))


def against_a_plain_loop(device: str, budget: float) -> Iterator[tuple[str, Ratio]]:
    plain = _through_adam("a plain loop", device)
    for way in ("unroll", "unroll(compile=True)"):
        yield way, compare(_through_adam(way, device), plain, device, budget, warm_ups=1, least=5)


def _problems(device: str) -> Iterator[tuple[str, Callable[..., Tensor], Tensor, Tensor]]:
    """Each has a name, the gradient of a loss, its root, and a penalty for each weight."""
    torch.manual_seed(0)
    for name, rows, columns in (
        ("ridge, 20 weights", 100, 20),
        ("logistic, 500 weights", 2000, 500),
    ):
        x = torch.randn(rows, columns, dtype=torch.float64, device=device)
        y = (x @ torch.randn_like(x[0]) + torch.randn_like(x[:, 0])).sign()
        is_ridge, penalties = "ridge" in name, torch.rand_like(x[0]) * 0.1 + 0.01

        def loss(w: Tensor, penalties: Tensor, own: Any = (x, y, is_ridge)) -> Tensor:
            x, y, is_ridge = own
            terms = (x @ w - y).square() if is_ridge else torch.nn.functional.softplus(-y * (x @ w))
            return terms.mean() + penalties @ w.square()

        root = fo.minimize(loss, torch.zeros_like(x[0]), (penalties,), tol=1e-8).params
        yield name, grad(loss), root, penalties


def against_torchopt(device: str, budget: float) -> Iterator[tuple[str, str, float, Ratio]]:
    """Both solve to 1e-8, from a root that is given. The number is the results' relative gap."""
    import torchopt

    solvers = {
        "conjugate gradients": (fo.solve_cg, torchopt.linear_solve.solve_cg),
        "the default": (fo.solve_gmres, torchopt.linear_solve.solve_normal_cg),
    }
    for name, optimality, root, penalties in _problems(device):
        for solver, (ours, theirs) in solvers.items():
            decorators = (
                fo.custom_root(optimality, solve=functools.partial(ours, tol=1e-8)),
                torchopt.diff.implicit.custom_root(optimality, 1, solve=theirs(rtol=1e-8)),
            )
            solve = lambda start, _: start.clone()  # noqa: E731
            steps = [functools.partial(_slope, own(solve), root, penalties) for own in decorators]
            gap = float((steps[0]() - steps[1]()).norm() / steps[1]().norm())
            yield name, solver, gap, compare(*steps, device, budget)


def _slope(solver: Callable[..., Tensor], root: Tensor, penalties: Tensor) -> Tensor:
    own = penalties.clone().requires_grad_()
    return torch.autograd.grad(solver(root, own).sin().sum(), own)[0]


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[3]))
    _differentiate(sys.argv[1], 20, 8)  # What torch loads at its first use is not counted.
    before, begun = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    _differentiate(sys.argv[1], int(sys.argv[2]), VALUES)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(grown / (2**20 if sys.platform == "darwin" else 2**10), time.perf_counter() - begun)
