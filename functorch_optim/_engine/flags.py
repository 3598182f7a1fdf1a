"""What a recording knows about the flags that switch stages on and off."""

from torch import Tensor

from .._tracing.tracer import Tracer, aten


def conditions_of(flag: Tensor | None, tracer: Tracer) -> list[Tensor]:
    """The flags of which this one is the conjunction, such as `has_grad` and a gate's answer."""
    if flag is None:
        return []
    node = tracer.nodes_of(flag)
    if node.target is not aten.bitwise_and.Tensor:
        return [node.meta["val"]]
    conditions = []
    for operand in node.all_input_nodes:
        conditions += conditions_of(operand.meta["val"], tracer)
    return conditions


def without(conditions: list[Tensor], known: list[Tensor]) -> list[Tensor]:
    """The conditions that are not among the known ones, each once."""
    known_ids = set(map(id, known))
    return list({id(x): x for x in conditions if id(x) not in known_ids}.values())
