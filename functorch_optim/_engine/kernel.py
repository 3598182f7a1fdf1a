"""The one kernel: a list of rules, composed over one piece of memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._core.formula import Formula, Scalars, advance_leaf
from .._core.numerics import promote, working_dtype

# "measure" returns the last rule's sums, "emit" returns the update, "state" writes state,
# "step" writes state and the parameter, and "perturb" writes the parameter and SAM's scratch.
Finish: TypeAlias = Literal["measure", "emit", "state", "step", "perturb"]


class Link(NamedTuple):
    """A rule, and where its inputs are."""

    formula: Formula
    columns: tuple[tuple[str, int], ...]  # each scalar's column in the table
    slots: tuple[tuple[str, int], ...]  # each state tensor's place among the operands
    on: int | None  # the column that says whether the leaf is stepped


class Recipe(NamedTuple):
    """All that a kernel's code depends on. Whatever changes between steps is in its table."""

    links: tuple[Link, ...]
    finish: Finish


class Rows(NamedTuple):
    """How a pack's rows belong to leaves."""

    owner: Tensor  # each row's leaf
    fill: Tensor  # how many of each row's values are real
    lengths: Tensor  # how many rows each of the pack's leaves has


Call: TypeAlias = Callable[[], Sequence[Tensor]]
Kernel: TypeAlias = Callable[[Tensor, Rows | None, Tensor, Tensor, Sequence[Tensor]], Call]


def eager_kernel(recipe: Recipe) -> Kernel:
    def ready(*operands: Any) -> Call:
        return lambda: run_recipe(recipe, *operands)

    return ready


def run_recipe(
    recipe: Recipe,
    table: Tensor,
    rows: Rows | None,
    grad: Tensor,
    param: Tensor,
    state: Sequence[Tensor],
) -> list[Tensor]:
    """`table` holds the scalars: one row for one leaf, or every leaf's row for a pack."""
    if rows is None:
        columns = table.unbind()
    else:
        by_row = table[rows.owner]
        columns = tuple([by_row[:, i : i + 1] for i in range(table.shape[1])])
    dtype = working_dtype(param.dtype)
    update, weights = grad if grad.dtype == dtype else grad.to(dtype), promote(param)
    writes: list[tuple[Tensor, Tensor]] = []
    for i, link in enumerate(recipe.links):
        formula, last = link.formula, i == len(recipe.links) - 1
        s = Scalars({name: columns[column] for name, column in link.columns})
        held = {name: state[slot] for name, slot in link.slots}
        seen = param if formula._raw_param else weights
        on = None if link.on is None else columns[link.on] > 0
        if last and recipe.finish == "measure":
            terms = formula.measure(update, held, seen, s)
            return [torch.stack([_total(t, on, rows, formula.sums_per_leaf) for t in terms])]
        update, changed = advance_leaf(formula, update, held, seen, s, on)
        if on is not None and (last or recipe.links[i + 1].on != link.on):
            update = torch.where(on, update, 0.0)
        for name, new in changed.items():
            scratch = name in formula._scratch
            if recipe.finish in ("state", "step") or (recipe.finish == "perturb" and scratch):
                writes.append((held[name], new))
    if recipe.finish == "emit":
        return [update.clone()]
    _write(writes, None if recipe.finish == "state" else update, param)
    return []


@functools.lru_cache(maxsize=1024)
def scalars_read(
    formula: Formula, hook: str, names: tuple[str, ...], dtype: torch.dtype
) -> tuple[str, ...]:
    """Which of the scalars an elementwise rule's hook reads, found by running it on one value."""
    read: set[str] = set()

    class Noting(Scalars):
        def _get(self, name: str) -> Any:
            read.add(name)
            return super()._get(name)

    param = torch.ones(1, dtype=dtype, device="cpu")
    one = promote(param)
    state = {**formula.init_leaf(one), **dict.fromkeys(formula._scratch, one)}
    scalars = Noting(dict.fromkeys(names, one[0]))
    getattr(formula, hook)(one, state, param if formula._raw_param else one, scalars)
    return tuple([name for name in names if name in read])


def _total(terms: Tensor, on: Tensor | None, rows: Rows | None, per_leaf: bool) -> Tensor:
    """The sum of the terms; for `per_leaf`, a vector with one sum for each leaf of the piece."""
    if rows is None:
        if (
            torch.compiler.is_compiling()
            and terms.is_cpu
            and terms.ndim == 1
            and len(terms) % 4 == 0
        ):
            terms = terms.view(4, -1).sum(0)  # a core reads four streams faster than one
        total = terms.sum() if on is None else torch.where(on, terms.sum(), 0.0)
        return total.reshape(1) if per_leaf else total
    real = torch.arange(terms.shape[1], dtype=rows.fill.dtype, device=terms.device) < rows.fill
    by_row = torch.where(real, terms, 0.0).sum(1)
    if on is not None:
        by_row = torch.where(on[:, 0], by_row, 0.0)
    if not per_leaf:
        return by_row.sum()
    # index_add would be simpler, but its order on a GPU varies, and replicas would drift apart.
    return torch.segment_reduce(by_row, "sum", lengths=rows.lengths, unsafe=True)


def _write(writes: Sequence[tuple[Tensor, Tensor]], update: Tensor | None, param: Tensor) -> None:
    """Write the results as if all at once, though one may be the old value of another target.

    Inductor 2.13 gets `w.copy_(p); p.copy_(y)` wrong, even through `clone`. Compiled kernels are
    safe because each always has an `on` column: every value is a `where`, never a bare alias.
    """
    if not torch.compiler.is_compiling():
        targets = {target.data_ptr() for target, _ in writes}

        def kept(value: Any) -> Any:
            return value.clone() if value is not None and value.data_ptr() in targets else value

        writes, update = [(target, kept(value)) for target, value in writes], kept(update)
    for target, value in writes:
        target.copy_(value)
    if update is not None:
        param.add_(update)
