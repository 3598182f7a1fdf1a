"""Running a transformation on a part of the tree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._plan.builder import Composite, PlanBuilder
from .._plan.stage import Stage
from .._rule.roles import Ascent
from .._rule.transformation import GradientTransformation, require_transformation
from .._trees.leaves import Members
from .._trees.selectors import Mask, both, check_mask, without
from .base import Wrapper, check_built
from .claims import check_names, claim

_EXAMPLE = '{"matrices": (fo.min_ndim(2), tx_a), "rest": (None, tx_b)}'


@dataclass(frozen=True)
class partition(Composite):
    """Give parts of the tree different transformations.

    The first part that matches takes a parameter, a selector of `None` takes the rest, and a
    parameter that no part takes is an error. A norm inside a part spans that part. SAM spans the
    whole tree, so it goes before the partition.

    Args:
        parts: A selector and a transformation for each name, in order.

    Examples:
        >>> matrices = fo.min_ndim(2)
        >>> tx = fo.partition({"lamb": (matrices, fo.lamb(1e-2)), "sgd": (None, fo.sgd(0.1))})
    """

    parts: Mapping[str, tuple[Mask | None, GradientTransformation]]

    def __post_init__(self) -> None:
        check_names("partition", self.parts, _EXAMPLE)
        for place, (name, part) in enumerate(self.parts.items(), start=1):
            if not (isinstance(part, Sequence) and len(part) == 2):
                raise ValueError(f"partition: {name!r} must be a pair, as in {_EXAMPLE}.")
            require_transformation("partition", part[1])
            if part[0] is not None:
                check_mask(f"partition: the selector of {name!r}", part[0])
            elif place < len(self.parts):
                raise ValueError(f"partition: {name!r} takes all the rest, so it must come last.")
        object.__setattr__(self, "parts", {name: tuple(p) for name, p in self.parts.items()})
        check_built(self)

    def __eq__(self, other: object) -> bool:
        """As a dataclass would, but the order of the parts counts."""
        if not isinstance(other, partition):
            return NotImplemented
        return list(self.parts.items()) == list(other.parts.items())

    def __hash__(self) -> int:
        return hash(tuple(self.parts.items()))

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        places = claim(
            builder.leaves, within, {name: mask for name, (mask, _) in self.parts.items()}
        )
        builder.unclaimed += sorted(without(within, frozenset([i for own in places for i in own])))
        stages = []
        for (name, (_, tx)), taken in zip(self.parts.items(), places, strict=True):
            branch = builder.serial()
            for stage in builder.stages(tx, taken):
                if isinstance(stage.rule, Ascent):
                    raise ValueError(
                        f"{stage.title} cannot stand inside a partition: one second pass serves "
                        "the whole tree. Write chain(sam(mask=...), partition(...))."
                    )
                path, suffix = (branch, *stage.path), f"/{name}{stage.suffix}"
                stages.append(stage._replace(path=path, suffix=suffix))
        builder.add_labels(places, {name: {} for name in self.parts})
        return stages


@dataclass(frozen=True)
class masked(Wrapper):
    """Apply `tx` to the leaves in `mask`, and pass the others on as they are.

    If `tx` holds the learning rate, a leaf left out would have its raw gradient applied as an
    update. That is an error unless the leaf is frozen or gets a rate from another stage.

    Args:
        tx: The transformation.
        mask: The leaves.

    Examples:
        >>> tx = fo.chain(fo.masked(fo.clip(1.0), fo.glob("rnn.*")), fo.adam(1e-3))
    """

    mask: Mask

    def __post_init__(self) -> None:
        check_mask("masked: mask", self.mask)
        super().__post_init__()

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        inside, branch = both(within, builder.select(self.mask)), builder.serial()
        stages = []
        for stage in builder.stages(self.tx, inside):
            reach = frozenset([*stage.reach, *without(within, inside)])
            stages.append(stage._replace(path=(branch, *stage.path), reach=reach))
        return stages


@dataclass(frozen=True)
class freeze(Composite):
    """Take parameters out of training, wherever in the chain this stands.

    They get zero updates, no decay and no state, and count in no norm. Their gradients are still
    computed: set `requires_grad` to False as well to save that work.

    Args:
        selector: The parameters: a selector, or any other mask.

    Examples:
        >>> tx = fo.chain(fo.freeze(fo.glob("body")), fo.sgd(1.0))
        >>> grads = {"body": torch.ones(1), "head": torch.ones(1)}
        >>> tx.update(grads, tx.init(grads))[0]
        {'body': tensor([0.]), 'head': tensor([-1.])}
    """

    selector: Mask

    def __post_init__(self) -> None:
        check_mask("freeze: selector", self.selector)

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        builder.freeze(both(within, builder.select(self.selector)))
        return []
