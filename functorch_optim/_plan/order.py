"""Finding chains that are certainly wrong: bad orders, no descent, and keys that stages share."""

from collections.abc import Sequence

from .._rule.roles import Ascent, Gate, Rounding
from .stage import Meetings, Stage


def check_route(route: Sequence[Stage], state_keys: Sequence[Sequence[str]]) -> None:
    """Check the stages that one leaf passes through, given the tensors that each keeps for it."""
    main = [stage for stage in route if not stage.is_aside]  # The rest were checked when built.
    for i, later in enumerate(main):
        for j, earlier in enumerate(main[:i]):
            waived = any(chain in later.waivers for chain in earlier.waivers)
            reason = _impossible(earlier, later) or (None if waived else _wrong(main, j, i))
            if reason is not None:
                raise ValueError(reason)
    _check_keys(route, state_keys)


def _impossible(earlier: Stage, later: Stage) -> str | None:
    if isinstance(earlier.rule, Rounding):
        return (
            f"{later.title} after {earlier.title} would work on an update that is already rounded. "
            f"Move {earlier.title} to the end of the chain."
        )
    accumulates = isinstance(earlier.rule, Gate) and not earlier.rule.needs_grad
    if later.needs == "examples" and accumulates:
        return (
            f"{later.title} takes the per-example gradients, so it cannot stand after "
            f"{earlier.name}. Begin the chain with it, and wrap that whole chain in {earlier.name}."
        )
    if _would_save_a_part(earlier, later):
        return (
            f"{later.name} after {earlier.title} would give each micro-batch a whole batch's "
            f"noise. Write {later.name}(chain({earlier.title}, ...), k), with the noise multiplier "
            "and the batch size of the whole batch."
        )
    if later.needs == "examples" and not earlier.disabled:
        return (
            f"{later.title} takes the per-example gradients, so {earlier.title} before it would "
            f"have no effect. Begin the chain with {later.title}."
        )
    for one, other in ((earlier, later), (later, earlier)):
        if one.needs is not None and isinstance(other.rule, Ascent):
            return f"{one.title} cannot work with the second gradient of {other.title}. Drop one."
    if later.needs == "objective" and accumulates:
        return (
            f"{later.title} cannot stand inside or after {earlier.name}: its loss belongs to one "
            "micro-batch. Add up the micro-batches in the loss, or accumulate with fo.Updater."
        )
    if not isinstance(later.rule, Ascent):
        return None
    if isinstance(earlier.rule, Ascent):
        return f"A chain takes one SAM stage, but has {earlier.title} and {later.title}. Drop one."
    if accumulates:
        gate = earlier.name
        return (
            f"{later.title} cannot stand inside or after {gate}: its second gradient belongs "
            f"to one micro-batch. Write chain({later.title}, {gate}(...)) for SAM on each "
            "micro-batch, or accumulate with fo.Updater."
        )
    return None


def _would_save_a_part(earlier: Stage, later: Stage) -> bool:
    if not (earlier.needs == "examples" and earlier.as_written.is_confidential()):
        return False
    gate = later.rule
    return isinstance(gate, Gate) and not gate.needs_grad and gate.confidential_while is None


def _seed_of(stage: Stage) -> int | None:
    """The seed of a stage that makes its own noise. Ours also depends on the stage's name."""
    seed = None if stage.rule.needs_uniform else getattr(stage.as_written, "seed", None)
    return seed if isinstance(seed, int) else None


def _negates(stage: Stage) -> bool:
    return stage.rule._sign() == -1


def _flips(route: Sequence[Stage], i: int) -> bool:
    """Whether stage `i` turns gradients into steps. A sign change before another does not."""
    if route[i].rule.role == "rate":
        return True
    return _negates(route[i]) and not any(_negates(stage) for stage in route[i + 1 :])


def _wrong(route: Sequence[Stage], j: int, i: int) -> str | None:
    earlier, later = route[j], route[i]
    role = later.rule.role
    waiver = " Pass check=False to chain if you mean it."
    if earlier.rule.role == "rate" and _negates(later):
        return (
            f"{later.title} after {earlier.title} flips the sign twice, so the loss would rise. "
            f"Keep one of them: a ready-made optimizer already applies its rate.{waiver}"
        )
    if _seed_of(later) is not None and _seed_of(later) == _seed_of(earlier):
        return (
            f"{earlier.title} and {later.title} both have seed={_seed_of(later)}, so they would "
            f"draw the same noise. Give one of them another seed.{waiver}"
        )
    if isinstance(earlier.rule, Ascent) and later.switch == "maximize":
        if later.disabled:
            return None
        return (
            f"maximize=True after {earlier.title} would perturb the weights the wrong way. "
            f"Write chain(scale(-1), {earlier.title}, ...) instead.{waiver}"
        )
    for search, bound, harm in (
        (earlier, later, "moves the weights off the line that was searched, so the loss may rise"),
        (later, earlier, "may step beyond the constraint"),
    ):
        if (
            search.needs == "objective"
            and search.rule.role != "optimizer"
            and bound.rule.role == "constraint"
        ):
            return (
                f"{later.title} after {earlier.title} {harm}. Drop the search, or write the "
                f"constraint into the model, as softplus(w) keeps a weight positive.{waiver}"
            )
    harms = {
        "decay": "makes the weights grow",
        "optimizer": "cancels the learning rate",
        "ascent": "perturbs the weights downhill",
    }
    if role in harms and _flips(route, j) and not later.disabled:
        harm, moved, place = harms[role], i, j
    elif earlier.rule.role in ("weights", "constraint") and _flips(route, i):
        harm, moved, place = f"hands {earlier.title} gradients instead of steps", j, i
    else:
        return None
    right = [*route[:moved], *route[moved + 1 :]]
    right.insert(place, route[moved])
    titles = ", ".join([stage.title for stage in right if not stage.disabled])
    return f"{later.title} after {earlier.title} {harm}. Write chain({titles}).{waiver}"


def _may_step(stage: Stage) -> bool:
    owns_a_rate = stage.has_rate and stage.rule._sign() is None
    return (_negates(stage) or owns_a_rate or stage.is_opaque) and not stage.is_aside


def check_stepped(stages: Sequence[Stage], leaf: int, name: str) -> None:
    """A leaf that a mask takes out of an optimizer needs its step from another stage.

    `stages` are those that reach it.
    """
    skipped = [s for s in stages if leaf not in s.members and _may_step(s)]
    if skipped and not any(leaf in stage.members and _may_step(stage) for stage in stages):
        raise ValueError(
            f"A mask takes {name!r} out of {skipped[0].title} and no other stage gives it a "
            "learning rate, so its raw gradient would be applied as an update. Add fo.freeze(...) "
            "for it, or use fo.partition. If a rule's mask is meant for its weight decay, annotate "
            "that with fo.Traits(zeroed_by_mask=True)."
        )


def refuse_climbing(routes: Sequence[Sequence[Stage]]) -> None:
    """For those who step weights: the pure update may well be meant to return a direction."""
    for route in routes:
        acting = [stage for stage in route if not stage.is_aside]
        keeps_sign = all(not stage.is_opaque and stage.rule._sign() == 1 for stage in acting)
        if acting and keeps_sign and not any(stage.waivers for stage in acting):
            raise ValueError(
                f"The chain adds the result of {acting[0].title} to the weights, and no stage "
                "negates it, so the loss would rise. End the chain with "
                "fo.scale_by_learning_rate(lr), or pass check=False to chain if you mean it."
            )


def _check_keys(route: Sequence[Stage], state_keys: Sequence[Sequence[str]]) -> None:
    owners: dict[tuple[str, str], int] = {}
    for i, (stage, tensors) in enumerate(zip(route, state_keys, strict=True)):
        keys = [("hyperparameter", key) for key in stage.group_keys()]
        keys += [("state key", stage.prefix + key) for key in (*tensors, *stage.rule.leaf_scalars)]
        for kind, key in keys:
            owner = owners.setdefault((kind, key), i)
            if owner != i:
                raise ValueError(_clash(route[owner], stage, kind, key))


def check_tree_keys(stages: Sequence[Stage], with_plain: bool) -> None:
    """Tree-wide state has one key for all leaves, so it clashes even across masks."""
    owners: dict[str, Stage] = {}
    for stage in stages:
        keys = [stage.tree_key(name) for name in stage.tree_scalars()]
        if with_plain and stage.plain is not None:
            keys.append(stage.plain_key)
        for key in keys:
            if key in owners:
                raise ValueError(_clash(owners[key], stage, "state key", key))
            owners[key] = stage


def _clash(first: Stage, second: Stage, kind: str, key: str) -> str:
    return (
        f"{first.title} and {second.title} would share the {kind} {key!r}. "
        f'Wrap one of them in fo.named("a_name", ...), which prefixes its keys.'
    )


def check_early(stages: Sequence[Stage]) -> None:
    """Check what can be known before there are parameters."""
    meetings = Meetings(stages)
    for path in dict.fromkeys([stage.path for stage in stages]):
        # Two masked stages may well act on different leaves: the plan sees to those.
        route = [stages[i] for i in meetings.around(path)]
        masked = [i for i, s in enumerate(route) if getattr(s.rule, "mask", None) is not None]
        for kept in masked or [0]:
            certain = [s for i, s in enumerate(route) if i == kept or i not in masked]
            check_route(certain, [()] * len(certain))
    check_tree_keys(stages, with_plain=False)
