"""Running transformations one after another."""

from dataclasses import dataclass, replace

from .._plan.builder import Composite, PlanBuilder
from .._plan.stage import Meetings, Stage
from .._rule.transformation import GradientTransformation, require_transformation
from .._trees.leaves import Members
from .base import check_built


@dataclass(frozen=True, init=False)
class chain(Composite):
    """Apply transformations in order, each to the output of the one before.

    Nesting chains changes nothing. An order that is certainly wrong, such as weight decay after
    the sign has been flipped, raises an error that shows the right one.

    Args:
        *stages: The transformations.
        check: Whether to refuse wrong orders, and to warn of a chain that never negates.

    Examples:
        >>> tx = fo.chain(
        ...     fo.clip_by_global_norm(1.0),
        ...     fo.scale_by_adam(),
        ...     fo.add_decayed_weights(0.05, mask=fo.min_ndim(2)),
        ...     fo.scale_by_learning_rate(1e-3),
        ... )
    """

    stages: tuple[GradientTransformation, ...]
    check: bool

    def __init__(self, *stages: GradientTransformation, check: bool = True) -> None:
        for stage in stages:
            require_transformation("chain", stage)
        object.__setattr__(self, "stages", stages)
        object.__setattr__(self, "check", check)
        check_built(self)

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        stages = [stage for tx in self.stages for stage in builder.stages(tx, within)]
        if not self.check:
            waiver = builder.serial()
            stages = [stage._replace(waivers=(*stage.waivers, waiver)) for stage in stages]
        meetings = Meetings(stages)
        stages = [stage for i, stage in enumerate(stages) if not _gives_way(stages, i, meetings)]
        meetings = Meetings(stages)
        return [_without_taken_keys(stages, i, meetings) for i in range(len(stages))]

    def __repr__(self) -> str:
        arguments = [repr(stage) for stage in self.stages] + ([] if self.check else ["check=False"])
        return f"chain({', '.join(arguments)})"


def _gives_way(stages: list[Stage], i: int, meetings: Meetings) -> bool:
    """Whether a disabled stage, such as the decay of 0 in `sgd`, has a twin to stand for it."""
    stage = stages[i]
    return stage.disabled and any(
        j != i and stages[j].title == stage.title and (j < i or not stages[j].disabled)
        for j in meetings.of(stage)
    )


def _without_taken_keys(stages: list[Stage], i: int, meetings: Meetings) -> Stage:
    stage = stages[i]
    for name, values in stage.values.items():
        traits = values.field.traits
        earlier = [stages[j] for j in meetings.of(stage) if j < i] if traits.yields_key else []
        if any(stage.group_key(name) in other.group_keys() for other in earlier):
            field = values.field._replace(traits=replace(traits, listed=False))
            stage = stage.with_values(name, values._replace(field=field))
    return stage


@dataclass(frozen=True)
class named(Composite):
    """Prefix the hyperparameter, state and metric keys of a transformation with `name_`.

    Two stages on one leaf never share a key, so a chain with two momenta or two clips needs
    this around one of them.

    Args:
        name: An identifier.
        tx: The transformation.

    Examples:
        >>> tx = fo.chain(fo.trace(0.9), fo.named("slow", fo.trace(0.99)))
        >>> [key for key in tx.init(torch.zeros(1)) if "buffer" in key]
        ['momentum_buffer', 'slow_momentum_buffer']
    """

    name: str
    tx: GradientTransformation

    def __post_init__(self) -> None:
        require_transformation("named", self.tx)
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise ValueError(f'named needs a name such as "slow", but got {self.name!r}.')

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        stages = builder.stages(self.tx, within)
        return [stage._replace(prefix=f"{self.name}_{stage.prefix}") for stage in stages]
