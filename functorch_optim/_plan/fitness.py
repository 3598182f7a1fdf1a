"""Refusing leaves that a stage cannot take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._rule.rule import Rule
from .._tracing.formula import LeafFormula, formula_of
from .._trees.leaves import Leaves, Members, is_dtensor
from .._trees.messages import listing
from .._trees.pairs import as_pairs
from .stage import Stage


def check_complex(route: Sequence[Stage], leaves: Leaves, leaf: int) -> None:
    pairs = as_pairs(leaves.tensors[leaf])
    for stage in route:
        if stage.plain is None and not _takes_pairs(stage.rule_for(leaf), pairs):
            raise ValueError(
                f"{stage.title} has no meaning for the complex parameter {leaves.names[leaf]!r}. "
                "Keep it from that with a mask or fo.partition. A rule of your own can set "
                "takes_complex = True."
            )


def _takes_pairs(rule: Rule, pairs: Tensor) -> bool:
    if rule.takes_complex is not None:
        return rule.takes_complex
    if torch.compiler.is_compiling() or not rule.elementwise:
        return rule.elementwise
    formula = formula_of(rule)
    return isinstance(formula.elementwise(pairs, formula.state_specs(pairs)), LeafFormula)


def check_whole_tree(stage: Stage, leaves: Leaves, trainable: Members) -> None:
    if stage.plain is None or not stage.plain.rule is not None:
        return
    if stage.needs is not None and (others := sorted(trainable - stage.members)):
        raise ValueError(
            f"{stage.title} must act on all trained parameters, but does not reach "
            f"{listing([leaves.names[i] for i in others])}. Move it out of its mask or part, or "
            "fo.freeze those."
        )
    for i in () if stage.plain.takes_shards else stage.member_leaves():
        if is_dtensor(leaves.tensors[i]):
            raise ValueError(
                f"{stage.title} takes whole trees, but {leaves.names[i]!r} is a DTensor. "
                "Replicate the model (DDP). A TreeRule of your own can set takes_shards = True."
            )
