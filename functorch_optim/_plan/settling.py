"""Working out what a stage's final values mean for each leaf, once no wrapper can edit them."""

from collections.abc import Sequence

from torch import Tensor

from .._rule.fields import Traits
from .._rule.roles import Comparison, Gate
from .._rule.rule import Rule, options_only
from .._trees.leaves import Members
from .._trees.selectors import both
from .._trees.structure import are_equal
from .stage import COUNT, Stage
from .values import flags

IS_MEMBER = "is_member"  # a value that the program reads, for the rules that need no gradient


def settled(stages: Sequence[Stage], trainable: Members, count: int) -> tuple[Stage, ...]:
    clocks = {s.opens: s.tree_key(s.rule.gate_clock) for s in stages if isinstance(s.rule, Gate)}
    return tuple(
        [
            _settled(
                stage,
                position,
                COUNT if stage.inside is None else clocks[stage.inside],
                trainable,
                count,
            )
            for position, stage in enumerate(stages)
        ]
    )


def _settled(stage: Stage, position: int, clock: str, trainable: Members, count: int) -> Stage:
    if isinstance(stage.rule, Comparison) and stage.recalls is None:
        raise ValueError(
            f"{stage.title} is a comparison, so it needs something to compare with. "
            f"Write fo.compared(tx, {stage.name}(...))."
        )
    members, values = both(stage.members, trainable), dict(stage.values)
    for name, own in stage.values.items():
        if own.field.traits.off_at_zero:
            on = [not value.is_zero for value in own.distinct]
            members = frozenset([i for i in members if on[own.choice.get(i, 0)]])
        if own.field.traits.with_next:
            ahead = tuple([value._replace(ahead=1) for value in own.distinct])
            field = own.field._replace(traits=Traits(listed=False))
            values["next_" + name] = own._replace(distinct=ahead, field=field)
    for name, own in stage.values.items():
        if own.field.traits.same_for_all:
            _check_same(stage, name, members)
    if not stage.rule.needs_grad:
        values[IS_MEMBER] = flags(members, count)
    variants, variant = _variants(stage)
    if stage.plain is not None and stage.plain.rule is not None:
        stage = stage._replace(stored_as={})
    return stage._replace(
        members=members,
        values=values,
        position=position,
        clock=clock,
        variants=variants,
        variant=variant,
    )


def _check_same(stage: Stage, name: str, members: Members) -> None:
    # A `TreeRule` has no other way to a leaf's factors either.
    own = [stage.values[name].of(i)[: 1 if stage.plain is None else 3] for i in members]
    for each, first in [pair for value in own for pair in zip(value, own[0], strict=True)]:
        if each is not first and (isinstance(each, Tensor) or each != first):
            raise ValueError(
                f"{stage.title} uses {stage.group_key(name)!r} for the whole tree, so every group "
                "must have the same value. Use fo.partition to run it separately on two parts."
            )


def _variants(stage: Stage) -> tuple[tuple[Rule, ...], dict[int, int]]:
    rule = stage.rule
    changed = [
        name
        for name, own in stage.values.items()
        if own.field.is_option
        and not own.field.traits.off_at_zero
        and not all([are_equal(value.given, getattr(rule, name)) for value in own.distinct])
    ]
    for name in changed:
        if name not in rule.leaf_options:
            raise ValueError(
                f"{stage.group_key(name)!r} is fixed when {stage.title} is built, and a group "
                f"cannot change it. Build the stage with that {name}, or use fo.partition."
            )
    if not changed:
        return (options_only(rule),), {}
    leaves = sorted(stage.reach) or [0]
    options = [tuple([stage.values[name].of(i).given for name in changed]) for i in leaves]
    places = {values: place for place, values in enumerate(dict.fromkeys(options))}
    variants = [options_only(rule._with(dict(zip(changed, v, strict=True)))) for v in places]
    return tuple(variants), {i: places[values] for i, values in zip(leaves, options, strict=True)}
