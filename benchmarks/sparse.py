"""A step on 4,096 random rows of an embedding: against a larger table, and against torch."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import nn

from functorch_optim import optim

from .contenders import LR, Step
from .timing import Ratio, compare

ROWS, TOUCHED, WIDTH, BATCHES = 200_000, 4096, 64, 16


def _stepping(cls: Callable[..., torch.optim.Optimizer], rows: int, device: str) -> Step:
    """The batches take turns, so that their rows are not in the cache."""
    torch.manual_seed(0)
    table = nn.Embedding(rows, WIDTH, sparse=True, device=device)
    tokens = torch.randint(rows, (BATCHES, TOUCHED), device=device)
    grads = [torch.autograd.grad(table(own).square().mean(), table.weight)[0] for own in tokens]
    optimizer, batches = cls(table.parameters(), LR), itertools.cycle(grads)

    def step() -> None:
        table.weight.grad = next(batches)
        optimizer.step()

    return step


def _on_small_tables(count: int, device: str) -> Step:
    tables = [nn.Embedding(16, 8, sparse=True, device=device) for _ in range(count)]
    for table in tables:
        table(torch.arange(4, device=device)).sum().backward()
    return optim.SparseAdam([table.weight for table in tables], LR).step


def tenfold_tables(device: str, budget: float) -> Ratio:
    return compare(*[_on_small_tables(count, device) for count in (100, 1000)], device, budget)


def compared(device: str, budget: float) -> Iterator[tuple[str, str, Ratio]]:
    for name in ("SparseAdam", "Adagrad", "SGD"):
        ours = _stepping(getattr(optim, name), ROWS, device)
        for other, module, rows in (
            ("10 x the rows", optim, 10 * ROWS),
            ("torch", torch.optim, ROWS),
        ):
            theirs = _stepping(getattr(module, name), rows, device)
            yield name, other, compare(ours, theirs, device, budget)
