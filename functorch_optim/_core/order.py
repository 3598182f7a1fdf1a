"""Refusing chains that are certainly wrong: bad orders, and keys that two stages share."""

from collections.abc import Sequence

from .plain import Plain
from .stage import Stage, probe


def check_route(route: Sequence[Stage]) -> None:
    """Check the stages that one leaf passes through."""
    for i, later in enumerate(route):
        for j, earlier in enumerate(route[:i]):
            waived = any(chain in later.waivers for chain in earlier.waivers)
            reason = _impossible(earlier, later) or (None if waived else _wrong(route, j, i))
            if reason is not None:
                raise ValueError(reason)
    _check_keys(route)


def _impossible(earlier: Stage, later: Stage) -> str | None:
    if later.formula.role != "ascent":
        return None
    if earlier.formula.role == "ascent":
        return f"A chain takes one SAM stage, but has {earlier.title} and {later.title}. Drop one."
    if earlier.formula._fills_gaps:
        return (
            f"{later.title} cannot stand inside or after multi_steps: its second gradient belongs "
            f"to one micro-batch. Write chain({later.title}, multi_steps(...)) for SAM on each "
            "micro-batch, or accumulate with fo.Updater."
        )
    return None


def _flips(route: Sequence[Stage], i: int) -> bool:
    """Whether stage `i` turns gradients into steps. A sign change before a rate stage does not."""
    formula = route[i].formula
    if formula.role == "rate":
        return True
    return formula._negates() and not any(s.formula.role == "rate" for s in route[i + 1 :])


def _wrong(route: Sequence[Stage], j: int, i: int) -> str | None:
    earlier, later = route[j], route[i]
    role = later.formula.role
    waiver = " Pass check=False to chain if you mean it."
    if earlier.formula.role == "rate" and later.formula._negates():
        return (
            f"{later.title} after {earlier.title} flips the sign twice, so the loss would rise. "
            f"Keep one of them: a ready-made optimizer already applies its rate.{waiver}"
        )
    if earlier.formula.role == "ascent" and later.formula._switch == "maximize":
        if later.dormant:
            return None
        return (
            f"maximize=True after {earlier.title} would perturb the weights the wrong way. "
            f"Write chain(scale(-1), {earlier.title}, ...) instead.{waiver}"
        )
    harms = {
        "decay": "makes the weights grow",
        "optimizer": "cancels the learning rate",
        "ascent": "perturbs the weights downhill",
    }
    if role in harms and _flips(route, j) and not later.dormant:
        harm, moved, place = harms[role], later, j
    elif earlier.formula.role == "weights" and _flips(route, i):
        harm, moved, place = f"hands {earlier.title} gradients instead of steps", earlier, i
    else:
        return None
    right = [stage for stage in route if stage is not moved]
    right.insert(place, moved)
    titles = ", ".join([stage.title for stage in right if not stage.dormant])
    return f"{later.title} after {earlier.title} {harm}. Write chain({titles}).{waiver}"


def _check_keys(route: Sequence[Stage]) -> None:
    owners: dict[tuple[str, str], Stage] = {}
    for stage in route:
        formula = stage.formula
        keys = [("hyperparameter", stage.group_key(name)) for name in stage.shown()]
        state = [*probe(formula, 2), *probe(formula, 1), *formula.leaf_scalars]
        keys += [("state key", stage.prefix + name) for name in state]
        for kind, key in keys:
            owner = owners.setdefault((kind, key), stage)
            if owner is not stage:
                raise ValueError(clash(owner, stage, kind, key))


def check_tree_keys(stages: Sequence[Stage], with_plain: bool) -> None:
    """Tree-wide state has one key for all leaves, so it clashes even across masks."""
    owners: dict[str, Stage] = {}
    for stage in stages:
        keys = [stage.tree_key(name) for name in stage.formula._first_tree_scalars()]
        if with_plain and isinstance(stage.formula, Plain):
            keys.append(stage.formula.key(stage))
        for key in keys:
            if key in owners:
                raise ValueError(clash(owners[key], stage, "state key", key))
            owners[key] = stage


def clash(first: Stage, second: Stage, kind: str, key: str) -> str:
    return (
        f"{first.title} and {second.title} would share the {kind} {key!r}. "
        f'Wrap one of them in fo.named("a_name", ...), which prefixes its keys.'
    )


def check_early(stages: Sequence[Stage]) -> None:
    """Check what can be known before there are parameters."""
    for path in dict.fromkeys([stage.path for stage in stages]):
        # Two masked stages may well act on different leaves: the plan sees to those.
        route = [s for s in stages if s.path == path[: len(s.path)]]
        masked = [s for s in route if getattr(s.formula, "mask", None) is not None]
        for kept in masked or route[:1]:
            check_route([s for s in route if s is kept or not any(s is m for m in masked)])
    check_tree_keys(stages, with_plain=False)
