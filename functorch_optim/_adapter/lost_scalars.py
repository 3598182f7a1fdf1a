"""Getting back the unlisted scalars that `torch.distributed.checkpoint` has not handed over.

In its flattened mode it hands over only the keys that `optimizer.state[p]` lists. And a partial
load of torch's checkpoint leaves the scalars as a new optimizer has them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._plan.plan import Plan
from .._plan.stage import COUNT, METRICS, Stage
from .._rule.roles import Gate
from .pairing import same_value
from .reader import GroupReader
from .saved_state import Entry, damaged
from .ungrouped import ParamGroup, params_of
from .unlisted import Entries, Unlisted, leaf_forms, listed

_CLEAR = (
    "If it is a flattened distributed checkpoint, call optimizer.state.clear() and "
    "optimizer.zero_grad() before set_state_dict"
)


def with_live_scalars(
    entries: Sequence[Entry], groups: Sequence[ParamGroup], state: Entries, unlisted: Unlisted
) -> list[Entry]:
    """If the entries hold the optimizer's own tensors, `dcp.load` has filled its scalars too."""
    live = [listed(state.get(param)) for param in params_of(groups)]
    are_own = any(entries) and all(
        saved.keys() == own.keys() and all(saved[key] is own[key] for key in own)
        for saved, own in zip(entries, live, strict=True)
        if saved
    )
    if not are_own:
        return list(entries)
    tree, records = unlisted.tree_for(state), unlisted.records(groups, state)
    return [
        saved and {**tree, **{key: x for key, (x, _) in record.items()}, **saved}
        for saved, record in zip(entries, records, strict=True)
    ]


def are_unlisted(plan: Plan, entries: Sequence[Entry]) -> bool:
    """Whether the entries lack all of the tree's scalars, as those of a stepped optimizer do."""
    keys = plan.tree_scalars.keys()
    return bool(keys) and any(entries) and all(map(keys.isdisjoint, entries))


def were_never_loaded(entries: Sequence[Entry], stages: Sequence[Stage]) -> bool:
    """Whether all clocks are at 0 although torch's own state shows that there have been steps."""
    of_gates = [s.tree_key(s.rule.gate_clock) for s in stages if isinstance(s.rule, Gate)]
    clocks = [entry[key] for entry in entries for key in (COUNT, *of_gates) if key in entry]
    if not (clocks and all(map(_is_zero, clocks))):
        return False
    shown = [entry[key] for entry in entries for key in ("step", "momentum_buffer") if key in entry]
    return not all(map(_is_zero, shown))


def _is_zero(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return bool(value == 0)
    total: Any = None if value.is_meta else value.abs().sum()
    return total is None or bool(getattr(total, "full_tensor", lambda: total)() == 0)


def without_scalars(plan: Plan, entries: Sequence[Entry]) -> list[Entry]:
    return [
        {k: x for k, x in entry.items() if k not in plan.tree_scalars and k not in form.unlisted}
        for entry, form in zip(entries, leaf_forms(plan), strict=False)
    ]


def check_recoverable(plan: Plan, entries: Sequence[Entry]) -> None:
    """Only the clocks, the metrics and a momentum's first step follow from torch's own keys."""
    lost = [key for key in plan.tree_scalars if key not in plan.clocks() and METRICS not in key]
    for entry, form in zip(entries, leaf_forms(plan), strict=False):
        unlisted = form.unlisted.items() if entry else ()
        lost += [k for k, owner in unlisted if METRICS not in k and owner != "momentum_buffer"]
    if lost:
        raise damaged(f"no entry has {lost[0]!r}. {_CLEAR}")


def check_count(
    reader: GroupReader, counts: Mapping[str, Tensor], saved: Sequence[Mapping[str, Any]]
) -> None:
    """A count that was taken from the parameters' steps must give the rates that were saved."""
    for (group, key, place), value in reader.next_values(counts).items():
        was = saved[group].get(key, value)
        if place is None and not same_value(value.float(), value.new_tensor(float(was)).float()):
            raise damaged(f"no entry has {COUNT!r}, and its steps do not give its {key}. {_CLEAR}")
