"""What a strict load demands of the saved state: no stage gets half of it, and none is dropped."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from ..._engine.storage import Address
from ..._plan.plan import Plan
from ..._plan.stage import Stage
from ..._precision.formats import CODES, SCALES
from ..._rule.rule import options_only
from ..._trees.messages import listing
from ..state.evaluation import TRAIN_PARAMS
from .contents import SavedEntry
from .report import LOOSELY, damaged


def check_leaf(plan: Plan, leaf: int, entry: SavedEntry) -> None:
    """A stage that has not met the leaf yet has no state for it, but half a state is damage."""
    name = plan.leaves.names[leaf]
    for stage in plan.route(leaf):
        keys = _needed_keys(plan, stage, leaf, entry)
        missing = [key for key in keys if key not in entry]
        if missing and (unread := _unread_tensors(plan, leaf, entry)):
            raise ValueError(
                f"The checkpoint has {listing(unread)} for {name!r}, where {stage.title} keeps "
                f"{listing(missing)}. Build the chain with the arguments that saved it. {LOOSELY}"
            )
        if 0 < len(missing) < len(keys):
            raise damaged(f"the state of {name!r} lacks {listing(missing)}")


def _needed_keys(plan: Plan, stage: Stage, leaf: int, entry: SavedEntry) -> list[str]:
    tensors = list(plan.state_specs(stage, leaf))
    if any(stage.prefix + key not in entry for key in tensors):
        # What only a group's option adds may have been switched on after the last step.
        always = _in_any_format(plan.ask_for_specs(stage, options_only(stage.rule), leaf))
        tensors = [key for key in tensors if key in always]
    return [stage.prefix + key for key in (*sorted(tensors), *stage.rule.leaf_scalars)]


def _unread_tensors(plan: Plan, leaf: int, entry: SavedEntry) -> list[str]:
    """The saved tensors that no stage would ever read, not even one that is disabled for now."""
    keys = [key for key, value in entry.items() if isinstance(value, Tensor) and value.ndim]
    unread = set(keys) - plan.leaf_specs(leaf).keys() - {TRAIN_PARAMS}
    for stage in plan.stages:
        if unread and leaf in stage.reach and stage.plain is not None:
            unread = {key for key in unread if not key.startswith(stage.plain_key)}
        elif unread and leaf in stage.reach and stage.switch is not None:
            names = _in_any_format(plan.ask_for_specs(stage, stage.rule_for(leaf), leaf))
            unread -= {stage.prefix + name for name in names}
    return sorted(unread)


def _in_any_format(keys: Iterable[str]) -> set[str]:
    spellings = set()
    for key in keys:
        spellings |= {key, key + CODES, key + SCALES}
    return spellings


def check_plain(
    plan: Plan, addresses: Iterable[Address], tree: SavedEntry, entries: Sequence[SavedEntry]
) -> None:
    """Plain functions or a `TreeRule` that have state for a leaf need all of it, and the tree's."""
    for stage in plan.plain:
        needed: dict[int | None, list[str]] = {None: []}
        for leaf, key in addresses:
            if f"{key}/".startswith(f"{stage.plain_key}/"):
                needed.setdefault(leaf, []).append(key)
        for leaf, keys in needed.items():
            held = tree if leaf is None else tree | entries[leaf]
            missing = [key for key in dict.fromkeys(keys + needed[None]) if key not in held]
            if missing and any(key in held for key in keys):
                owner = "the tree" if leaf is None else repr(plan.leaves.names[leaf])
                raise damaged(f"the state of {owner} lacks {listing(missing)}")
