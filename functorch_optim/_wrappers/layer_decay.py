"""Smaller rates for the layers that are further from the head."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import torch

from .._plan.builder import PlanBuilder
from .._plan.stage import Stage
from .._plan.values import Value, as_factor
from .._rule.fields import Range
from .._trees.leaves import Members
from .._trees.messages import nearest
from .._trees.selectors import Mask, check_mask, compiled_regex, require_names, select
from .base import Wrapper


@dataclass(frozen=True)
class with_layer_decay(Wrapper):
    r"""Multiply the rate of layer `i` by `decay^(n - i)`, for fine-tuning.

    The embeddings are layer 0, the blocks count from 1, and all other parameters form the head,
    layer `n`. A tied weight goes by its first name.

    The factor is applied after the rate is read, so it holds under any schedule or torch
    scheduler. Param groups show the head's rate; `fo.describe` shows each layer's.

    Args:
        tx: The transformation.
        decay: The factor from one layer to the one below: a number or a 0-d tensor.
        embeddings: The parameters below the first block.
        blocks: A regular expression that captures a block's number in a parameter's name. It
            may capture several, such as a stage and a block.

    Examples:
        >>> tx = fo.with_layer_decay(
        ...     fo.sgd(1.0), 0.5, embeddings=fo.glob("embed"), blocks=r"h\.(\d+)"
        ... )
        >>> grads = {name: torch.ones(()) for name in ("embed", "h.0", "h.1", "head")}
        >>> [float(u) for u in tx.update(grads, tx.init(grads))[0].values()]
        [-0.125, -0.25, -0.5, -1.0]
    """

    decay: Annotated[float | torch.Tensor, Range(above=0, at_most=1)]
    _: KW_ONLY
    embeddings: Mask
    blocks: str

    def __post_init__(self) -> None:
        check_mask("with_layer_decay: embeddings", self.embeddings)
        _block_places(self.blocks, (), ())
        super().__post_init__()

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        stages, leaves = builder.stages(self.tx, within), builder.leaves
        if not any(stage.has_rate for stage in stages):
            raise ValueError(
                "with_layer_decay needs the learning rate inside it, as a hyperparameter called "
                "lr. Wrap the whole chain."
            )
        builder.tells_leaves_apart = True
        require_names(leaves, "with_layer_decay")
        if leaves.partial:  # the factors depend on all layers, and no param group shows them
            return stages
        leaves = leaves._replace(aliases=tuple([aliases[:1] for aliases in leaves.aliases]))
        names = tuple([aliases[0] for aliases in leaves.aliases])
        places = _block_places(self.blocks, names, leaves.numbered)
        head = max([0, *places]) + 1
        # A block's own parameters stay in it, even if one is called an embedding.
        embeddings = select(self.embeddings, leaves)
        layers = {i: places[i] or (0 if i in embeddings else head) for i in sorted(within)}

        def lowered(value: Value, layer: int) -> Value:
            factor = as_factor(self.decay, head - layer) if layer < head else 1.0
            return value._replace(leaf_scale=value.leaf_scale * factor)

        return [
            stage.with_values("lr", stage.values["lr"].refined(layers, lowered))
            if stage.has_rate
            else stage
            for stage in stages
        ]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]  # Dynamo cannot trace re
def _block_places(
    pattern: Any, names: tuple[str, ...], numbered: tuple[str, ...]
) -> tuple[int, ...]:
    """Each name's block, counted from 1, or 0 outside the blocks."""
    example = r"as in blocks=r'layers\.(\d+)\.'"
    if not isinstance(pattern, str) or not compiled_regex(pattern).groups:
        raise ValueError(f"blocks must capture a block's number, {example}, but is {pattern!r}.")
    search, numbers = compiled_regex(pattern).search, []
    for match in map(search, names if any(map(search, names)) else numbered or names):
        digits = [
            int(text) for text in (match.groups() if match else ()) if text and text.isdigit()
        ]
        numbers.append(tuple(digits))
    blocks = sorted({number for number in numbers if number})
    if names and not blocks:
        raise ValueError(
            f"blocks={pattern!r} finds a number in no parameter's name. Nearest names: "
            f"{', '.join(nearest(pattern, names, 3))}. Capture the number, {example}."
        )
    places = {number: place for place, number in enumerate(blocks, start=1)}
    return tuple([places.get(number, 0) for number in numbers])
