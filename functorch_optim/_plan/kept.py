"""What a stage keeps for a leaf, and in which format."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._precision.formats import Format, format_for
from .._rule.numerics import working_dtype
from .._rule.rule import Rule
from .._tracing.formula import formula_of
from .._tracing.specs import Specs, StateSpec


class Kept(NamedTuple):
    """A stage's tensors for one leaf, by the rule's own keys."""

    seen: Specs  # as the rule's hooks get them
    stored: Specs
    format: Format | None = None


NOTHING = Kept({}, {})


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _made_from_weights(
    rule: Rule, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[str, ...] | None:
    return formula_of(rule).keys_made_from_weights(torch.Size(shape), dtype, device)


def kept_for(rule: Rule, param: Tensor, specs: Specs, dtype: torch.dtype | None) -> Kept:
    """`dtype` is the one that `compress_state` asks for."""
    if param.is_complex():  # as in torch, state like the parameter is complex too
        pairs = (*param.shape, 2), param.real.dtype
        own = StateSpec(param.shape, param.dtype)
        return Kept(specs, {key: own if spec == pairs else spec for key, spec in specs.items()})
    if dtype is None or not param.ndim:
        return Kept(specs, specs)
    named = (*rule.exact_keys(), *rule.anchor_keys, rule.residual_key)
    like_the_leaf = param.shape, working_dtype(param.dtype)
    keys = [key for key, spec in specs.items() if spec == like_the_leaf and key not in named]
    if keys:
        shape = tuple([int(size) for size in param.shape])
        copies = _made_from_weights(rule, shape, param.dtype, param.device)
        keys = [] if copies is None else [key for key in keys if key not in copies]
    if not keys:
        return Kept(specs, specs)
    stored_as = format_for(dtype, keys, param)
    return Kept(specs, stored_as.specs(specs), stored_as)
