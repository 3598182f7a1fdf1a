"""Running transformations one after another."""

from dataclasses import dataclass, replace

from .._plan.builder import Composite, PlanBuilder
from .._plan.stage import Stage
from .._rule.transformation import GradientTransformation, require_transformation
from .._trees.selectors import Members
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
        stages = [stage for i, stage in enumerate(stages) if not _gives_way(stages, i)]
        return [_without_taken_keys(stage, stages[:i]) for i, stage in enumerate(stages)]

    def __repr__(self) -> str:
        arguments = [repr(stage) for stage in self.stages] + ([] if self.check else ["check=False"])
        return f"chain({', '.join(arguments)})"


def _gives_way(stages: list[Stage], i: int) -> bool:
    """Whether a disabled stage, such as the decay of 0 in `sgd`, has a twin to stand for it."""
    stage = stages[i]
    return stage.disabled and any(
        j != i
        and other.title == stage.title
        and other.meets(stage)
        and (j < i or not other.disabled)
        for j, other in enumerate(stages)
    )


def _without_taken_keys(stage: Stage, earlier: list[Stage]) -> Stage:
    for name, values in stage.values.items():
        key, traits = stage.group_key(name), values.field.traits
        if traits.yields_key and any(s.meets(stage) and key in s.group_keys() for s in earlier):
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
