"""A kernel: the formulas of several stages, composed over one piece of memory."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._compat.inductor import computed_once, in_short_vectors
from .._compat.torch_private import inside_func_transform, is_traced
from .._precision.formats import CODES, SCALES, Format
from .._precision.leaf_step import Positions, advance_stored, as_seen, moved_along
from .._precision.random_bits import positions_in
from .._rule.numerics import promote, working_dtype
from .._rule.rule import INCOMING, advance_leaf
from .._rule.scalars import Scalars
from .._tracing.formula import Halves, LeafFormula

Output: TypeAlias = Literal["sums", "update", "state", "scratch", "param"]
NOTHING = frozenset[Output]()
SUMS, UPDATE = frozenset[Output](["sums"]), frozenset[Output](["update"])
STATE, SCRATCH = frozenset[Output](["state"]), frozenset[Output](["scratch"])
PARAM = frozenset[Output](["param"])

# Besides the rules' state, a piece may have operands under these keys.
SCRATCH_PREFIX = "scratch/"  # It begins the key of a scratch tensor, which all stages share.
START = "start/"  # The position of the first element in its leaf, or that of each row's.
OWNER, FILL = "owner/", "fill/"  # For each row of a pack: its leaf, and its real elements.
TARGET = "target/"  # Where the new weights go, if `param` is SAM's copy of the old ones.


class KernelStage(NamedTuple):
    """A stage's formula, and where a kernel finds its arguments."""

    formula: LeafFormula
    state: tuple[tuple[str, str], ...]  # Each entry's key for the rule, and its key in a piece.
    format: Format | None
    residual: str | None  # The key of the operand that the rule sees added to the weights.
    anchors: tuple[str, ...]  # The keys of the operands that move along with its rounding.
    remembers: str | None  # These two are the stage's own.
    recalls: str | None
    needs_gather: bool  # Whether it needs whole leaves, which ranks shard or share out.
    halves: Halves | None = None  # If so, what spares some of its state the journey.
    # The layout leaves the rest to each job.
    columns: tuple[tuple[str, int], ...] = ()  # Each scalar's column in the table.
    on: int | None = None  # The columns of the two flags in `StageInputs`.
    passes: int | None = None
    surely_on: bool = False  # Whether a piece for which `on` is off is left out of the call.

    @property
    def draws(self) -> bool:
        return self.format is not None or self.formula.rule.needs_uniform

    @property
    def scales(self) -> list[str]:
        """The keys of the state that has one value a row."""
        names = [] if self.format is None else [name + SCALES for name in self.format.keys]
        return [key for name, key in self.state if name in names]

    @property
    def written_keys(self) -> list[str]:
        return [*[key for _, key in self.state], *self.anchors]

    def in_halves(self) -> tuple["KernelStage", ...]:
        """Two stages that do this one's work, of which the first runs on shards, or else itself."""
        if self.halves is None:
            return (self,)
        keys, own = self.halves.first_keys, self._replace(halves=None)
        stored = keys | {key + ending for key in keys for ending in (CODES, SCALES)}
        early = tuple([entry for entry in self.state if entry[0] in stored])
        late = tuple([entry for entry in self.state if entry not in early])
        first = own._replace(
            formula=self.halves.first, state=early, needs_gather=False, passes=None
        )
        second = own._replace(formula=self.halves.second, state=late)
        return first, second._replace(format=None, residual=None, remembers=None)


@dataclasses.dataclass(frozen=True)
class KernelSpec:
    """All that a kernel's code depends on. Whatever changes between steps is in its table."""

    stages: tuple[KernelStage, ...]
    returns: frozenset[Output]  # With "sums", the last stage measures and does not update.
    writes: frozenset[Output]
    packed: bool = False
    sums_by_row: bool = False  # Whether a sum comes back as a vector, and not as a number.
    has_target: bool = False

    def narrowed(
        self, stages: Sequence[KernelStage], returns: frozenset[Output], writes: frozenset[Output]
    ) -> "KernelSpec":
        """A kernel over the same pieces that does only some of this one's work."""
        has_target = self.has_target and "param" in writes
        return KernelSpec(tuple(stages), returns, writes, self.packed, self.sums_by_row, has_target)

    def without_writes(self) -> "KernelSpec":
        """A kernel that returns all that this one needs for its writes."""
        state = STATE if (self.returns | self.writes) & (STATE | SCRATCH) else NOTHING
        return self.narrowed(self.stages, self.returns & SUMS or UPDATE | state, NOTHING)

    @functools.cached_property
    def keys(self) -> tuple[str, ...]:
        """The keys of all operands besides the gradient and the parameter."""
        keys = [key for stage in self.stages for key in (*stage.written_keys, stage.residual)]
        remembered = [stage.remembers for stage in self.stages]
        keys += [stage.recalls for stage in self.stages if stage.recalls not in remembered]
        keys += [START] * any(stage.draws for stage in self.stages)
        keys += [OWNER, FILL] * self.packed + [TARGET] * self.has_target
        return tuple(dict.fromkeys(filter(None, keys)))

    @functools.cached_property
    def passed_on(self) -> list[str]:
        """The keys of the updates that a comparison in a later kernel needs from this one."""
        recalled = [stage.recalls for stage in self.stages]
        remembered = [stage.remembers for stage in self.stages if "update" in self.returns]
        return [key for key in remembered if key is not None and key not in recalled]

    @property
    def sum_count(self) -> int:
        return len(self.stages[-1].formula.rule.sums)


class PackedLeaves(NamedTuple):
    """The leaves of a pack that a pass steps, for a rule that takes them one by one."""

    leaves: Sequence[int]
    split: Callable[[Tensor], list[Tensor]]  # It gives their views of a tensor like the pack.
    first_rows: Sequence[int]


class Piece(NamedTuple):
    """The operands of a kernel: a pack, a leaf, or a slice of a leaf."""

    grad: Tensor
    param: Tensor
    state: Mapping[str, Tensor]
    row: int = 0  # A leaf's row in the table.
    packed: PackedLeaves | None = None

    def operands(self, keys: Sequence[str]) -> list[Tensor]:
        return [self.grad, self.param, *[self.state[key] for key in keys]]

    def after(self, result: "Result") -> "Piece":
        """The piece as the next kernel gets it."""
        if result.update is None:
            return self
        return Piece(result.update, self.param, {**self.state, **result.remembered}, *self[3:])


def piece_of(operands: Sequence[Tensor], keys: Sequence[str], row: int = 0) -> Piece:
    """The opposite of `Piece.operands`."""
    return Piece(operands[0], operands[1], dict(zip(keys, operands[2:], strict=True)), row)


class Result(NamedTuple):
    """What a kernel returns for one piece."""

    update: Tensor | None = None
    state: Mapping[str, Tensor] = {}  # Only the entries that have changed.
    remembered: Mapping[str, Tensor] = {}
    sums: Sequence[Tensor] = ()

    def of(self, i: int) -> "Result":
        """One piece's result, out of one that has a list or a stack in the place of each tensor."""
        return Result(
            None if self.update is None else self.update[i],
            {key: own[i] for key, own in self.state.items()},
            {key: own[i] for key, own in self.remembered.items()},
            [own[i] for own in self.sums],
        )


Batch: TypeAlias = Sequence[Piece]
Call: TypeAlias = Callable[[], Sequence[Result]]
# From a step's table and the gradient of each piece: a call for each batch, still to be made.
Calls: TypeAlias = Callable[[Tensor, Sequence[Tensor]], list[Call]]
# Memory for temporaries that all calls use in turn, so no result in it may be kept.
Buffers: TypeAlias = dict[Hashable, Tensor]


class Kernel:
    """A spec as one backend runs it. This base class runs it operation by operation.

    A kernel keeps no operand, so it can serve step after step.
    """

    def __init__(self, spec: KernelSpec, batch_size: int = 0) -> None:
        """`batch_size` bounds the elements of one call, and so its temporaries."""
        self.spec, self._batch_size = spec, batch_size
        # These are the columns on which hooks branch, if this class is to call those.
        self._branches = {
            column
            for stage in (spec.stages if type(self) is Kernel else ())
            for name, column in stage.columns
            if name in stage.formula.rule.branch_scalars
        }

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        """The pieces in their order, divided into what one call takes."""
        batches: list[list[Piece]] = []
        filled = self._batch_size + 1
        for piece in pieces:
            filled += piece.param.numel()
            if filled > self._batch_size:
                batches.append([])
                filled = piece.param.numel()
            batches[-1].append(piece)
        return batches

    def prepared(self, table: Tensor, batches: Sequence[Batch], buffers: Buffers | None) -> Calls:
        """It serves all tables and gradients with the forms of these, and keeps neither."""
        places = [[piece[1:] for piece in batch] for batch in batches]

        def calls(table: Tensor, grads: Sequence[Tensor]) -> list[Call]:
            run, rest = functools.partial(self._run, table), iter(grads)
            if self._branches and places and not (table.is_meta or is_traced()):
                # A GPU is waited for once, and not for each leaf.
                run = functools.partial(self._run_branches, table, table.tolist())
            return [
                functools.partial(run, [Piece(next(rest), *place) for place in own])
                for own in places
            ]

        return calls

    def _run_branches(self, table: Tensor, rows: list[Any], batch: Batch) -> Sequence[Result]:
        def composed(columns: Sequence[Tensor], piece: Piece) -> Result:
            numbers = rows if table.ndim == 1 else rows[piece.row]
            known = [numbers[c] if c in self._branches else x for c, x in enumerate(columns)]
            return compose(self.spec, known, piece)

        return [run_kernel(self.spec, table, piece, composed) for piece in batch]

    def results(self, table: Tensor, pieces: Sequence[Piece]) -> list[Result]:
        calls = self.prepared(table, self.batches(pieces), None)
        return [own for call in calls(table, [piece.grad for piece in pieces]) for own in call()]

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        return [run_kernel(self.spec, table, piece) for piece in batch]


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
    if "sums" not in spec.returns:
        return result
    on, sums = spec.stages[-1].on, []
    for terms in result.sums:
        terms = torch.where(_is_real(piece), terms, 0.0) if spec.packed else terms
        total = terms.sum(1) if spec.sums_by_row else terms.sum()
        if on is not None:
            total = torch.where((columns[on][:, 0] if per_row else columns[on]) > 0, total, 0.0)
        sums.append(total.to(table.dtype))
    return Result(sums=sums)


def compose(spec: KernelSpec, columns: Sequence[Tensor], piece: Piece) -> Result:
    """All of a kernel but adding up: the result's `sums` are still the terms."""
    grad, param, state, dtype = *piece[:3], working_dtype(piece.param.dtype)
    update, weights = grad if grad.dtype == dtype else grad.to(dtype), promote(param)
    positions = _positions(spec, piece) if START in spec.keys else None
    new_state: dict[str, Tensor] = {}
    remembered: dict[str, Tensor] = {}
    for i, stage in enumerate(spec.stages, start=1):
        rule, following = stage.formula.rule, spec.stages[i : i + 1]
        s = Scalars({name: columns[column] for name, column in stage.columns})
        held = {name: state[key] for name, key in stage.state}
        if stage.remembers is not None:
            remembered[stage.remembers] = update
        if stage.recalls is not None:
            held[INCOMING] = {**state, **remembered}[stage.recalls]
        seen = param if rule.raw_param else weights
        seen = seen if stage.residual is None else seen + state[stage.residual]
        if not following and "sums" in spec.returns:
            if positions is not None:
                held, s = as_seen(rule, stage.format, update, held, s, positions)
            return Result(sums=list(rule.measure(update, held, seen, s)))
        on, given = None if stage.on is None else columns[stage.on] > 0, update
        if positions is None:
            update, changed = advance_leaf(rule, given, held, seen, s, on)
        else:
            arguments = rule, stage.format, (given, held, seen, s), on
            update, changed = advance_stored(*arguments, positions, stage.surely_on)
        if stage.anchors:
            anchors = {key: new_state.get(key, state[key]) for key in stage.anchors}
            new_state.update(moved_along(anchors, given, update, on))
        if stage.passes is not None and not (following and _masks_too(following[0], stage.passes)):
            update = torch.where(columns[stage.passes] > 0, update, 0.0)
        new_state.update({key: changed[name] for name, key in stage.state if name in changed})
    passed_on = {key: remembered[key].clone() for key in spec.passed_on}
    return written(spec, piece, Result(update, new_state, passed_on), weights)


def written(spec: KernelSpec, piece: Piece, new: Result, weights: Tensor | None = None) -> Result:
    """Write what the spec writes, and return what it returns."""
    assert new.update is not None
    keeps_state = "state" in spec.returns
    keys = [key for key in new.state if keeps_state or _output_of(key) in spec.writes]
    update, *values = _unaliased([new.update, *[new.state[key] for key in keys]], spec, piece)
    state = dict(zip(keys, values, strict=True))
    for key, value in () if keeps_state else state.items():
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
    start, like = piece.state[START], piece.grad
    keeps_state = "state" in spec.returns | spec.writes
    if like.ndim != 2 or not like.numel():
        numbers = positions_in(like) + start[0]
        return Positions(
            in_short_vectors(numbers) if like.ndim == 1 else numbers, None, keeps_state
        )
    # Rows and columns are numbered apart, as Inductor fills a vector with a range one at a time.
    if start.ndim == 1:
        start = computed_once(positions_in(like[:, :1]) * like.shape[1] + start[0])
    numbers = computed_once(positions_in(like[:1])) + start
    return Positions(numbers, _is_real(piece) if spec.packed else None, keeps_state)


def _is_real(pack: Piece) -> Tensor:
    """Which elements of a pack are no padding."""
    fill = pack.state[FILL]
    return torch.arange(pack.param.shape[1], dtype=fill.dtype, device=fill.device) < fill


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
