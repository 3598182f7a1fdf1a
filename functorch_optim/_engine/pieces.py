"""What a kernel is to do, what it works on, and what it returns."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor

from .._precision.formats import CODES, SCALES, Format
from .._tracing.formula import Halves, LeafFormula

Output: TypeAlias = Literal["sums", "update", "state", "scratch", "param"]
NOTHING = frozenset[Output]()
SUMS = frozenset[Output](["sums"])
UPDATE = frozenset[Output](["update"])
STATE = frozenset[Output](["state"])
SCRATCH = frozenset[Output](["scratch"])
PARAM = frozenset[Output](["param"])

# Besides the rules' state, a piece may have operands under these keys.
SCRATCH_PREFIX = "scratch/"  # It begins the key of a scratch tensor, which all stages share.
START = "start/"  # The position of the first element in its leaf, or that of each row's.
OWNER = "owner/"  # For each row of a pack, its leaf.
FILL = "fill/"  # For each row of a pack, the number of its elements that are no padding.
TARGET = "target/"  # Where the new weights go, if `param` is SAM's copy of the old ones.


class KernelStage(NamedTuple):
    """A stage's formula, and where a kernel finds its arguments."""

    formula: LeafFormula
    state: tuple[tuple[str, str], ...]  # Each entry's key for the rule, and its key in a piece.
    format: Format | None
    residual: str | None  # The key of the operand that the rule sees added to the weights.
    anchors: tuple[str, ...]  # The keys of the operands that move along with its rounding.
    remembers: str | None  # The key under which it keeps its input for a later comparison.
    recalls: str | None  # The key of the kept update with which it compares its input.
    needs_gather: bool  # Whether it needs whole leaves, which ranks shard or share out.
    # The elementwise half of the hook runs on the shards, so its state is never sent between ranks.
    halves: Halves | None = None
    # The layout leaves the rest to each job.
    columns: tuple[tuple[str, int], ...] = ()  # Each scalar's column in the table.
    on: int | None = None  # The columns of the two flags in `StageInputs`.
    passes: int | None = None
    measures: bool = False  # If so, it gives the terms of the rule's sums, and changes nothing.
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
        keys = self.halves.first_keys
        whole = self._replace(halves=None)
        stored = keys | {key + ending for key in keys for ending in (CODES, SCALES)}
        early = tuple([entry for entry in self.state if entry[0] in stored])
        late = tuple([entry for entry in self.state if entry not in early])
        first = whole._replace(
            formula=self.halves.first, state=early, needs_gather=False, passes=None
        )
        second = whole._replace(formula=self.halves.second, state=late)
        return first, second._replace(format=None, residual=None, remembers=None)


@dataclasses.dataclass(frozen=True)
class KernelSpec:
    """All that a kernel's code depends on. Whatever changes between steps is in its table."""

    stages: tuple[KernelStage, ...]
    returns: frozenset[Output]  # With "sums", it returns nothing else, and writes nothing.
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
        if "sums" in self.returns:
            return self.narrowed(self.stages, SUMS, NOTHING)
        needs_state = (self.returns | self.writes) & (STATE | SCRATCH)
        return self.narrowed(self.stages, UPDATE | STATE if needs_state else UPDATE, NOTHING)

    @functools.cached_property
    def keys(self) -> tuple[str, ...]:
        """The keys of all operands besides the gradient and the parameter."""
        keys = [key for stage in self.stages for key in (*stage.written_keys, stage.residual)]
        remembered = [stage.remembers for stage in self.stages]
        keys += [stage.recalls for stage in self.stages if stage.recalls not in remembered]
        if any(stage.draws for stage in self.stages):
            keys.append(START)
        if self.packed:
            keys += [OWNER, FILL]
        if self.has_target:
            keys.append(TARGET)
        return tuple(dict.fromkeys(filter(None, keys)))

    @functools.cached_property
    def passed_on(self) -> list[str]:
        """The keys of the updates that a comparison in a later kernel needs from this one."""
        recalled = [stage.recalls for stage in self.stages]
        remembered = [stage.remembers for stage in self.stages if "update" in self.returns]
        return [key for key in remembered if key is not None and key not in recalled]

    @functools.cached_property
    def sum_counts(self) -> list[int]:
        """How many sums each stage has that measures."""
        return [len(stage.formula.rule.sums) for stage in self.stages if stage.measures]

    @functools.cached_property
    def sum_flags(self) -> list[int | None]:
        """For each sum, the column that says whether a leaf counts in it."""
        measuring = [stage for stage in self.stages if stage.measures]
        return [stage.on for stage in measuring for _ in stage.formula.rule.sums]

    @property
    def sum_count(self) -> int:
        return len(self.sum_flags)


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
            {key: stack[i] for key, stack in self.state.items()},
            {key: stack[i] for key, stack in self.remembered.items()},
            [stack[i] for stack in self.sums],
        )
