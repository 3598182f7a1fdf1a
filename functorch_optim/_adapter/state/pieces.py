"""Refusing the chains that would go wrong on flat pieces of parameters, or on some at a time.

DeepSpeed's ZeRO replaces each group's parameters by a flat piece, and steps the pieces in turns.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._plan.builder import PlanBuilder
from ..._plan.stage import Stage
from ..._rule.roles import Ascent
from ..._rule.rule import options_only
from ..._rule.transformation import GradientTransformation
from ..._tracing.formula import formula_of
from ..._trees.leaves import Leaves
from ..groups.params import ParamGroup, params_of

_SELECTS = "the chain tells parameters apart by their names or shapes"
_USE_GROUPS = "Give the optimizer param groups in place of masks"


class Originals:
    """The layout of the parameters that the user gave, to tell what a framework has done since."""

    def __init__(self) -> None:
        self._layout: list[list[int | None]] = []  # It has the number of axes, by group.
        self._vectors: set[int] = set()  # It has the `id` of each one that has one axis, or may.

    def add(self, groups: Sequence[ParamGroup]) -> None:
        self._layout += _layout_of(groups)
        self._vectors |= _vectors_in(groups)

    def follow(self, groups: Sequence[ParamGroup]) -> None:
        """Pruning and sharding replace parameters one for one, and the new ones are whole too."""
        if self.have_layout_of(groups):
            self._vectors = _vectors_in(groups)

    def have_layout_of(self, groups: Sequence[ParamGroup]) -> bool:
        return _layout_of(groups) == self._layout

    def were_flattened(self, groups: Sequence[ParamGroup]) -> bool:
        """Whether the groups show only new vectors, which do not replace vectors one for one."""
        params = params_of(groups)
        are_new_vectors = all(_axes(p) == 1 and id(p) not in self._vectors for p in params)
        return bool(params and self._layout) and are_new_vectors and not self.have_layout_of(groups)


def _axes(param: Tensor) -> int | None:
    return None if is_lazy(param) else param.ndim


def _layout_of(groups: Sequence[ParamGroup]) -> list[list[int | None]]:
    return [list(map(_axes, group["params"])) for group in groups]


def _vectors_in(groups: Sequence[ParamGroup]) -> set[int]:
    return {id(param) for param in params_of(groups) if _axes(param) in (1, None)}


def check_fit_for_pieces(tx: GradientTransformation) -> None:
    """Raise unless the chain treats each element by itself, and all elements alike."""
    stages, selects = _laid_out(tx)
    problem = f"{_SELECTS}. {_USE_GROUPS}" if selects else None
    for stage in stages:
        if reason := _why_not_on_pieces(stage):
            problem = problem or f"{stage.title} {reason}. Leave that stage out"
    if problem is not None:
        raise ValueError(
            "The optimizer's parameters were swapped for flat pieces, as DeepSpeed's ZeRO does, "
            f"but {problem}, or use DDP or FSDP2, which keep parameters apart."
        )


def _why_not_on_pieces(stage: Stage) -> str | None:
    if stage.plain is not None:
        return f"is a {stage.plain.description}, which takes whole trees"
    if stage.rule.sums:
        return "sums over parameters"
    reason = formula_of(options_only(stage.rule)).why_shapes_may_matter()
    return reason and f"may go by their shapes: it {reason}"


def why_not_in_turns(tx: GradientTransformation) -> str | None:
    """An error's text, unless several calls of `step()` on some parameters equal one on all."""
    stages, selects = _laid_out(tx)
    problem = f"{_SELECTS}. {_USE_GROUPS}" if selects else None
    for stage in stages:
        problem = problem or _problem_in_turns(stage)
    return problem and (
        "The param groups show their parameters in turns, with a step() for each, as under "
        f"DeepSpeed's ZeRO. But {problem}, or show all parameters to one step()."
    )


def _problem_in_turns(stage: Stage) -> str | None:
    if scheduled := stage.schedules():
        return (
            f"the schedule of {scheduled[0]} in {stage.title} would advance at each turn, and so "
            "run fast. Give the chain a plain number and use torch's scheduler"
        )
    rule = stage.rule
    keeps_tree_state = stage.tree_scalars().keys() - set(rule.metrics)
    sums_over_the_tree = rule.sums and not rule.sums_per_leaf
    if stage.plain or isinstance(rule, Ascent) or keeps_tree_state or sums_over_the_tree:
        return f"{stage.title} works on the whole tree once a step. Leave that stage out"
    return None


def _laid_out(tx: GradientTransformation) -> tuple[list[Stage], bool]:
    """The chain's stages, and whether it has a mask, a group or a part."""
    builder = PlanBuilder(Leaves((), [], ()))
    return builder.stages(tx), builder.tells_leaves_apart
