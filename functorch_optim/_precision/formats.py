"""The formats in which a stage stores a leaf's state. Its rule sees only the full precision."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._rule.numerics import promote, rounded_at_random
from .._rule.rule import LeafState, Rule
from .._tracing.formula import formula_of
from .._tracing.specs import Specs, StateSpec
from .._trees.shards import as_shard_of, distributed_like, joined, local, sharding_of, split_axes
from . import int8_blocks
from .random_bits import element_bits, uniform

# Other keys than torch's, so that no tool takes the codes for the values.
CODES, SCALES = "_codes", "_scales"
INT8_STATE = "the int8 state of compress_state"
# Outside a step, this many values are converted at a time, which bounds the temporaries.
_SLICE = 1 << 19


class Format(NamedTuple):
    """Which entries of a stage's state are compressed for a leaf, and to which dtype."""

    dtype: torch.dtype
    keys: tuple[str, ...]

    @property
    def in_blocks(self) -> bool:
        return self.dtype == torch.int8

    def specs(self, exact: Specs) -> Specs:
        """What is stored in place of the tensors that the rule sees."""
        stored = {}
        for key, spec in exact.items():
            if key in self.keys and self.in_blocks:
                stored[key + CODES] = StateSpec(spec.shape, self.dtype)
                stored[key + SCALES] = StateSpec(
                    int8_blocks.scales_shape(spec.shape), torch.float32
                )
            else:
                stored[key] = StateSpec(spec.shape, self.dtype) if key in self.keys else spec
        return stored

    def read(
        self,
        stored: Mapping[str, Tensor],
        dtype: torch.dtype,
        decoded: Callable[[Tensor, Tensor], Tensor] = int8_blocks.decoded,
    ) -> LeafState:
        """The state as the rule sees it."""
        state = dict(stored)
        for key in self.keys:
            if self.in_blocks:
                state[key] = decoded(state.pop(key + CODES), state.pop(key + SCALES))
            state[key] = state[key].to(dtype)
        return state

    def written(
        self, changed: LeafState, positions: Tensor, key: Tensor, real: Tensor | None
    ) -> LeafState:
        """What to store for changed entries, still in 32 bits. Outside `real` lies padding."""
        stored = dict(changed)
        for draw, name in enumerate(self.keys, start=1):
            if name in changed:
                values, bits = stored.pop(name).float(), element_bits(positions, key, draw)
                if self.in_blocks:
                    values = values if real is None else torch.where(real, values, 0.0)
                    stored[name + CODES], stored[name + SCALES] = int8_blocks.encoded(values, bits)
                else:
                    stored[name] = rounded_at_random(values, self.dtype, uniform(bits))
        return stored

    def nearest(self, state: Mapping[str, Tensor]) -> LeafState:
        """What to store for first or loaded values, of a whole leaf or of a DTensor."""
        stored = {}
        for key, values in state.items():
            if key in self.keys and self.in_blocks:
                stored[key + CODES], stored[key + SCALES] = _nearest_codes(values)
            else:
                stored[key] = values.to(self.dtype) if key in self.keys else values
        return stored


def format_for(dtype: torch.dtype, keys: list[str], param: Tensor) -> Format:
    """A leaf whose shards may end within a block gets bf16, which any number of ranks can load."""
    axes = split_axes(param)
    in_whole_blocks = not axes or (max(axes) == 0 and int8_blocks.fills_rows(param.shape))
    return Format(dtype if in_whole_blocks else torch.bfloat16, tuple(keys))


def first_state(rule: Rule, param: Tensor, stored_as: Format | None) -> LeafState:
    """`init_leaf` in a format. Where it can, it never holds a large leaf's state in float32."""
    if stored_as is None:
        return rule.init_leaf(promote(param))
    is_large = not torch.compiler.is_compiling() and local(param).numel() > _SLICE
    if not (is_large and formula_of(rule).initializes_elementwise(param.dtype)):
        return stored_as.nearest(rule.init_leaf(promote(param)))
    parts = [stored_as.nearest(rule.init_leaf(promote(part))) for part in _slices(param)]
    state = {}
    for key in list(parts[0]):
        is_scales = key.removesuffix(SCALES) in stored_as.keys and key.endswith(SCALES)
        state[key] = _whole([part.pop(key) for part in parts], param, is_scales)
    return state


def _slices(tensor: Tensor, size: int = _SLICE) -> Sequence[Tensor]:
    return torch.split(local(tensor).reshape(-1), size)


def _nearest_codes(values: Tensor) -> tuple[Tensor, Tensor]:
    encoded = (int8_blocks.encoded(part, None) for part in _slices(values))
    codes, scales = zip(*[(own.to(torch.int8), scale) for own, scale in encoded], strict=True)
    return _whole(codes, values, False), _whole(scales, values, True)


def _whole(parts: Sequence[Tensor], like: Tensor, are_scales: bool) -> Tensor:
    shape, own = like.shape, local(like).shape
    if are_scales:
        shape, own = int8_blocks.scales_shape(shape), int8_blocks.scales_shape(own)
    return as_shard_of(torch.cat(list(parts)).view(own), like, shape)


def reformatted(
    entry: Mapping[str, Any], prefix: str, exact: Specs, stored_as: Format | None
) -> dict[str, Any]:
    """A leaf's saved state, with one stage's entries in its format, whichever they were in.

    What does not fit is left as it is, for the caller to refuse.
    """
    entry, in_blocks = dict(entry), stored_as is not None and stored_as.in_blocks
    for name, spec in exact.items():
        key = prefix + name
        codes, scales = entry.get(key + CODES), entry.get(key + SCALES)
        if stored_as is not None and in_blocks and name in stored_as.keys:
            if _repeats(entry.get(key), codes, scales):
                del entry[key]
            elif _has_shape(entry.get(key), spec.shape):
                stored = stored_as.nearest({name: _in_whole_blocks(entry.pop(key))})
                entry.update({prefix + own: tensor for own, tensor in stored.items()})
        elif (
            name + CODES not in exact
            and _has_shape(codes, spec.shape)
            and _has_shape(scales, int8_blocks.scales_shape(spec.shape))
        ):
            codes, scales = entry.pop(key + CODES), entry.pop(key + SCALES)
            if key not in entry:  # Codes that only repeat the values may be sharded within a block.
                entry[key] = expanded(codes, scales)
    return entry


def in_other_format(
    entry: Mapping[str, Any], prefix: str, stored_as: Format, param: Tensor
) -> dict[str, Tensor]:
    """If shards of rows would give an int8 leaf bf16 state: its entries in the form that it lacks.

    bf16 holds the value of every code exactly.
    """
    other = {}
    for key in (
        [] if int8_blocks.fills_rows(param.shape) and stored_as.in_blocks else stored_as.keys
    ):
        key = prefix + key
        if stored_as.in_blocks and key + CODES in entry:
            other[key] = expanded(entry[key + CODES], entry[key + SCALES]).bfloat16()
        elif key in entry:
            whole = entry[key] if sharding_of(param) is None else joined(entry[key])
            for ending, own in zip((CODES, SCALES), _nearest_codes(whole), strict=True):
                other[key + ending] = distributed_like(own, param)
    return other


def expanded(codes: Tensor, scales: Tensor) -> Tensor:
    """The values in float32, of a whole leaf or of a DTensor."""
    own = _slices(scales.float(), _SLICE // int8_blocks.BLOCK)
    return _whole(list(map(int8_blocks.decoded, _slices(codes), own)), codes, False)


def _repeats(values: Any, codes: Any, scales: Any) -> bool:
    """Whether these are the values of the codes, as `in_other_format` adds them."""
    if not all(type(x) is Tensor for x in (values, codes, scales)):
        return False
    fits = values.shape == codes.shape and scales.shape == int8_blocks.scales_shape(codes.shape)
    return bool(fits and values.equal(expanded(codes, scales).to(values)))


def _in_whole_blocks(saved: Any) -> Tensor:
    fits = sharding_of(saved) is None or format_for(torch.int8, [], saved).in_blocks
    values: Tensor = saved if fits else joined(saved)
    return values


def _has_shape(value: Any, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape == shape
