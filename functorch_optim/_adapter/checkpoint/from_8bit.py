"""Reading the 8-bit Adam checkpoints of bitsandbytes and torchao as if torch had written them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..._trees.shards import as_shard_of, local
from ..groups.decay_placement import DECOUPLED
from .contents import Contents, SavedEntry
from .report import damaged

# bitsandbytes nests its tensors under this key, to hide them from FSDP. It did not always.
_NESTED = "__bnb_optimizer_quant_state__"
# bitsandbytes numbers its moments. The number also ends the keys of each one's table and scales.
_MOMENTS = {"1": "exp_avg", "2": "exp_avg_sq"}
_BLOCK_SIZES = 256, 2048  # The second is that of its releases before 0.44.
_ONLY_FOR_ADEMAMIX = ("alpha", "t_alpha", "t_beta3")


def with_torchs_groups(contents: Contents) -> Contents:
    """bitsandbytes decouples the decay in its Adam as in its AdamW, and does not say so."""
    if not any("state2" in _flat(entry) for entry in contents.entries.values()):
        return contents
    groups = []
    for saved in contents.groups:
        group = {key: value for key, value in saved.items() if key not in _ONLY_FOR_ADEMAMIX}
        groups.append({**group, DECOUPLED: True})
    return contents._replace(groups=groups)


def with_torchs_state(saved: SavedEntry) -> SavedEntry:
    """One parameter's entry with its moments in float32. Any other entry stays as it is."""
    entry = {key: _from_torchao(value) for key, value in _flat(saved).items()}
    if "state1" in entry and "state2" in entry:
        for number, key in _MOMENTS.items():
            entry[key] = _take_moment(entry, number)
    return entry


def _flat(entry: Mapping[str, Any]) -> SavedEntry:
    flat = dict(entry)
    return {**flat.pop(_NESTED, {}), **flat}


def _from_torchao(value: Any) -> Any:
    """torchao keeps a moment in a subclass of `Tensor`, which under FSDP2 is a DTensor's shard."""
    if not isinstance(value, Tensor) or not type(local(value)).__module__.startswith("torchao."):
        return value
    return as_shard_of(local(value).dequantize().float(), value)


def _take_moment(entry: SavedEntry, number: str) -> Tensor:
    """A code is a place in a table of values, which each block scales by its largest size."""
    codes: Tensor = entry.pop(f"state{number}")
    if codes.is_floating_point():  # It keeps small parameters in float32.
        return codes
    table = entry.pop(f"qmap{number}", None)
    scales = entry.pop(f"absmax{number}", None)
    if table is None or scales is None:
        raise damaged("its 8-bit state is not in blocks, as it is with block_wise=True")
    for size in _BLOCK_SIZES:
        if scales.shape == (-(-codes.numel() // size),):
            by_element = scales.repeat_interleave(size)[: codes.numel()]
            values: Tensor = table[codes.int()] * by_element.view(codes.shape)
            return values
    raise damaged(f"its 8-bit state has {scales.numel()} scales for {codes.numel()} values")
