"""The one kernel: a list of rules, composed over one piece of memory."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._rule.numerics import promote, working_dtype
from .._rule.rule import advance_leaf
from .._rule.scalars import Scalars
from .._rule.ways import Verdict

# "measure" returns the last rule's sums. "emit" returns the update, and "keep" also each new state
# tensor. "state" writes the state, "step" also the parameter, and "perturb" writes the parameter
# and the ascent's scratch.
Finish: TypeAlias = Literal["measure", "emit", "keep", "state", "step", "perturb"]


class Link(NamedTuple):
    """A rule in a kernel, and where its inputs are."""

    verdict: Verdict
    columns: tuple[tuple[str, int], ...]  # each scalar's column in the table
    slots: tuple[tuple[str, int], ...]  # each state tensor's place among the operands
    on: int | None  # the columns of the visit's two flags
    passes: int | None


class KernelSpec(NamedTuple):
    """All that a kernel's code depends on. Whatever changes between steps is in its table."""

    links: tuple[Link, ...]
    finish: Finish


class Rows(NamedTuple):
    """How a pack's rows belong to leaves."""

    owner: Tensor  # each row's leaf
    fill: Tensor  # how many of each row's elements are real
    lengths: Tensor  # how many rows each of the pack's leaves has


Call: TypeAlias = Callable[[], Sequence[Tensor] | None]
Kernel: TypeAlias = Callable[[Tensor, Rows | None, Tensor, Tensor, Sequence[Tensor]], Call]
"""Takes the arguments of `run_kernel` after the spec, and returns the call, still to be made."""
Backend: TypeAlias = Callable[[KernelSpec], Kernel]


def run_kernel(
    spec: KernelSpec,
    table: Tensor,
    rows: Rows | None,
    grad: Tensor,
    param: Tensor,
    state: Sequence[Tensor],
) -> list[Tensor]:
    """`table` holds the scalars: one row for one leaf, or every leaf's row for a pack."""
    columns = table.unbind() if rows is None else table[rows.owner].unsqueeze(2).unbind(1)
    dtype = working_dtype(param.dtype)
    update, weights = grad if grad.dtype == dtype else grad.to(dtype), promote(param)
    new_state: dict[int, Tensor] = {}
    for i, link in enumerate(spec.links):
        rule, following = link.verdict.rule, spec.links[i + 1 : i + 2]
        s = Scalars({name: columns[column] for name, column in link.columns})
        held = {name: state[slot] for name, slot in link.slots}
        seen = param if rule.raw_param else weights
        on = None if link.on is None else columns[link.on] > 0
        if not following and spec.finish == "measure":
            terms = rule.measure(update, held, seen, s)
            totals = [_total(t, on, rows, rule.sums_per_leaf).to(dtype) for t in terms]
            return [torch.stack(totals)]
        update, changed = advance_leaf(rule, update, held, seen, s, on)
        if link.passes is not None and not (following and _masks_too(following[0], link.passes)):
            update = torch.where(columns[link.passes] > 0, update, 0.0)
        for name, slot in link.slots:
            if name in changed and (spec.finish != "perturb" or name in rule.scratch_keys):
                new_state[slot] = changed[name]
    if spec.finish == "emit":
        return [update.clone()]
    update, *values = _unaliased([update, *new_state.values()], [param, *state], spec)
    if spec.finish == "keep":
        kept = dict(zip(new_state, values, strict=True))
        return [update, *[kept.get(slot, update.new_empty(0)) for slot in range(len(state))]]
    for slot, value in zip(new_state, values, strict=True):
        state[slot].copy_(value)
    if spec.finish != "state":
        param.add_(update)
    return []


def _masks_too(link: Link, column: int) -> bool:
    """Whether the link ignores its input wherever this flag is off. A user's rule may raise."""
    return link.on == column and link.verdict.rule._is_builtin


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
    if on is None and not per_leaf:
        return torch.where(real, terms, 0.0).sum()
    by_row = torch.where(real, terms, 0.0).sum(1)
    if on is not None:
        by_row = torch.where(on[:, 0], by_row, 0.0)
    if not per_leaf:
        return by_row.sum()
    # index_add would be simpler, but its order on a GPU varies, and replicas would drift apart.
    return torch.segment_reduce(by_row, "sum", lengths=rows.lengths, unsafe=True)


def _unaliased(results: list[Tensor], targets: Sequence[Tensor], spec: KernelSpec) -> list[Tensor]:
    """Results that no write can change, though a rule may return a view of its old state.

    Inductor 2.13 gets `w.copy_(p); p.copy_(y)` wrong, even through `clone`. Compiled kernels are
    safe because each link has an `on` column there: every result is a `where`, never an alias.
    """
    if torch.compiler.is_compiling():
        return results
    builtin = all(link.verdict.rule._is_builtin for link in spec.links)
    address = Tensor.data_ptr if builtin else _storage_address  # built-ins take no views
    written = set(map(address, targets))
    return [result.clone() if address(result) in written else result for result in results]


def _storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
