"""Running transformations one after another."""

from dataclasses import dataclass

from .fields import Checked
from .order import check_early
from .stage import Site, Stage, empty_site
from .transformation import GradientTransformation, check_transformation


@dataclass(frozen=True, init=False)
class chain(GradientTransformation):
    """Apply transformations in order, each to the output of the one before.

    Nesting chains changes nothing. An order that is certainly wrong, such as weight decay after
    the sign has been flipped, raises an error that shows the right one.

    Args:
        *stages: The transformations.
        check: Whether to refuse wrong orders.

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
            check_transformation("chain", stage)
        object.__setattr__(self, "stages", stages)
        object.__setattr__(self, "check", check)
        check_built(self)

    def _stages(self, site: Site, within: list[bool]) -> list[Stage]:
        stages = [stage for tx in self.stages for stage in tx._stages(site, within)]
        if not self.check:
            waiver = site.serial()
            for stage in stages:
                stage.waivers += (waiver,)
        return [stage for i, stage in enumerate(stages) if not _yields(stages, i)]

    def __repr__(self) -> str:
        arguments = [repr(stage) for stage in self.stages] + ([] if self.check else ["check=False"])
        return f"chain({', '.join(arguments)})"


def _yields(stages: list[Stage], i: int) -> bool:
    """Whether an unused stage, such as the decay of 0 in `sgd`, gives way to a twin in use."""
    stage = stages[i]
    return stage.dormant and any(
        j != i
        and (other.title, other.meets(stage)) == (stage.title, True)
        and (j < i or not other.dormant)
        for j, other in enumerate(stages)
    )


def stages_without_leaves(tx: GradientTransformation) -> list[Stage]:
    return tx._stages(empty_site(), [])


def check_built(tx: GradientTransformation) -> None:
    check_early(stages_without_leaves(tx))


def signature(tx: GradientTransformation) -> str:
    """The stages in order, by which a checkpoint recognises its chain."""
    return " > ".join(stage.title + stage.suffix for stage in stages_without_leaves(tx))


@dataclass(frozen=True)
class Wrapper(Checked, GradientTransformation):
    """A transformation that changes the stages of another. It is checked when it is built."""

    tx: GradientTransformation

    def __post_init__(self) -> None:
        check_transformation(type(self).__name__, self.tx)
        super().__post_init__()
        check_built(self)


@dataclass(frozen=True)
class named(GradientTransformation):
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
        check_transformation("named", self.tx)
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise ValueError(f'named needs a name such as "slow", but got {self.name!r}.')

    def _stages(self, site: Site, within: list[bool]) -> list[Stage]:
        stages = self.tx._stages(site, within)
        for stage in stages:
            stage.prefix = f"{self.name}_{stage.prefix}"
        return stages
