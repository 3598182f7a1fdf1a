"""The formulas of several stages, composed over one piece. Every backend starts from this."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._compat.inductor import computed_once
from .._compat.torch_private import inside_func_transform
from .._precision.leaf_step import Positions, advance_stored, as_seen, moved_along
from .._precision.random_bits import positions_in
from .._rule.numerics import promote, working_dtype
from .._rule.rule import INCOMING, advance_leaf
from .._rule.scalars import Scalars
from .pieces import (
    FILL,
    OWNER,
    SCRATCH_PREFIX,
    START,
    TARGET,
    KernelSpec,
    KernelStage,
    Output,
    Piece,
    Result,
)


def run_kernel(
    spec: KernelSpec,
    table: Tensor,
    piece: Piece,
    composed: Callable[[Sequence[Tensor], Piece], Result] | None = None,
) -> Result:
    """The table has a row of scalars for each leaf, or is one row. `composed` may be a graph."""
    per_row = spec.packed and table.ndim > 1
    if per_row:
        columns = table[piece.state[OWNER]][..., None].unbind(1)
    else:
        columns = (table if table.ndim == 1 else table[piece.row]).unbind()
    result = compose(spec, columns, piece) if composed is None else composed(columns, piece)
    sums = []
    for terms, on in zip(result.sums, spec.sum_flags, strict=True):
        terms = torch.where(_is_real(piece), terms, 0.0) if spec.packed else terms
        total = terms.sum(1) if spec.sums_by_row else terms.sum()
        if on is not None:
            total = torch.where((columns[on][:, 0] if per_row else columns[on]) > 0, total, 0.0)
        sums.append(total.to(table.dtype))
    return result._replace(sums=sums)


def compose(spec: KernelSpec, columns: Sequence[Tensor], piece: Piece) -> Result:
    """All of a kernel but adding up: the result's `sums` are still the terms."""
    grad, param, state = piece[:3]
    dtype = working_dtype(param.dtype)
    update = grad if grad.dtype == dtype else grad.to(dtype)
    weights = promote(param)
    positions = _positions(spec, piece) if START in spec.keys else None
    new_state: dict[str, Tensor] = {}
    remembered: dict[str, Tensor] = {}
    terms: list[Tensor] = []
    for place, stage in enumerate(spec.stages):
        rule = stage.formula.rule
        s = Scalars({name: columns[column] for name, column in stage.columns})
        held = {name: state[key] for name, key in stage.state}
        if stage.remembers is not None:
            remembered[stage.remembers] = update
        if stage.recalls is not None:
            held[INCOMING] = {**state, **remembered}[stage.recalls]
        seen = param if rule.raw_param else weights
        seen = seen if stage.residual is None else seen + state[stage.residual]
        if stage.measures:
            if positions is not None:
                held, s = as_seen(rule, stage.format, update, held, s, positions)
            terms += rule.measure(update, held, seen, s)
            continue
        on = None if stage.on is None else columns[stage.on] > 0
        given = update
        if positions is None:
            update, changed = advance_leaf(rule, given, held, seen, s, on)
        else:
            arguments = rule, stage.format, (given, held, seen, s), on
            update, changed = advance_stored(*arguments, positions, stage.surely_on)
        if stage.anchors:
            anchors = {key: new_state.get(key, state[key]) for key in stage.anchors}
            new_state.update(moved_along(anchors, given, update, on))
        if stage.passes is not None and not _is_masked_later(spec, place, stage.passes):
            update = torch.where(columns[stage.passes] > 0, update, 0.0)
        new_state.update({key: changed[name] for name, key in stage.state if name in changed})
    if "sums" in spec.returns:
        return Result(sums=terms)
    passed_on = {key: remembered[key].clone() for key in spec.passed_on}
    terms = _unaliased(terms, spec, piece) if terms else []
    return written(spec, piece, Result(update, new_state, passed_on), weights)._replace(sums=terms)


def written(spec: KernelSpec, piece: Piece, new: Result, weights: Tensor | None = None) -> Result:
    """Write what the spec writes, and return what it returns."""
    assert new.update is not None
    keeps_state = "state" in spec.returns
    keys = [key for key in new.state if keeps_state or _output_of(key) in spec.writes]
    update, *values = _unaliased([new.update, *[new.state[key] for key in keys]], spec, piece)
    state = dict(zip(keys, values, strict=True))
    if not keeps_state:
        for key, value in state.items():
            piece.state[key].copy_(value)
    if spec.has_target:
        piece.state[TARGET].copy_((piece.param if weights is None else weights) + update)
    elif "param" in spec.writes:
        piece.param.add_(update)
    if "update" not in spec.returns:
        return Result()
    return Result(update, state if keeps_state else {}, new.remembered)


def _output_of(key: str) -> Output:
    return "scratch" if key.startswith(SCRATCH_PREFIX) else "state"


def _positions(spec: KernelSpec, piece: Piece) -> Positions:
    start = piece.state[START]
    like = piece.grad
    keeps_state = "state" in spec.returns | spec.writes
    if like.ndim != 2 or not like.numel():
        numbers = positions_in(like) + start[0]
        return Positions(numbers, None, keeps_state)
    # Rows and columns are numbered apart, as Inductor fills a vector with a range one at a time.
    if start.ndim == 1:
        start = computed_once(positions_in(like[:, :1]) * like.shape[1] + start[0])
    numbers = computed_once(positions_in(like[:1])) + start
    return Positions(numbers, _is_real(piece) if spec.packed else None, keeps_state)


def _is_real(pack: Piece) -> Tensor:
    """Which elements of a pack are no padding."""
    fill = pack.state[FILL]
    return torch.arange(pack.param.shape[1], dtype=fill.dtype, device=fill.device) < fill


def _is_masked_later(spec: KernelSpec, place: int, column: int) -> bool:
    """Whether all that reads a stage's update ignores it wherever this flag is off."""
    later = spec.stages[place + 1 :]
    for stage in later:
        if not _masks_too(stage, column):
            return False
        if not stage.measures:
            return True
    return bool(later) and "sums" in spec.returns


def _masks_too(stage: KernelStage, column: int) -> bool:
    """Whether the stage ignores its input wherever this flag is off. Python might raise on it."""
    formula = stage.formula
    return stage.on == column and formula.is_elementwise and not formula.needs_python


def _unaliased(results: list[Tensor], spec: KernelSpec, piece: Piece) -> list[Tensor]:
    """Results that no write can change, though a rule may return a view of its old state.

    Inductor 2.13 gets `w.copy_(p); p.copy_(y)` wrong, even through `clone`. Compiled kernels are
    safe because each stage has an `on` column there: every result is a `where`, never an alias.
    """
    if inside_func_transform():  # A stacked kernel's operands are copies.
        return results
    memory = set(map(Tensor.untyped_storage, piece.operands(spec.keys)[1:]))
    return [result.clone() if result.untyped_storage() in memory else result for result in results]
