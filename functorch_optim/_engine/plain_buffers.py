"""Keeping the state of plain functions in fixed memory, as the replays of a CUDA graph need it."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import copy_all
from .._trees.structure import flatten
from .capture import check_warm


class PlainBuffers:
    """Writes new state into the tensors of the old, if those are the engine's own copies.

    Any other tensor may share its memory with something else, and is replaced.
    """

    def __init__(self) -> None:
        self._copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def settled(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
        """`new` holds copies that nothing else refers to."""
        free = dict(self._copies.items())
        states = {}
        targets = []
        sources = []
        for key, state in new.items():
            flat = flatten(state)
            before = flatten(old[key])
            buffers = dict(zip(before.numbered_paths, before.values, strict=True))
            leaves = list(flat.values)
            for i, (path, leaf) in enumerate(zip(flat.numbered_paths, leaves, strict=True)):
                if isinstance(leaf, Tensor) and leaf is not buffers.get(path):
                    buffer = free.pop(id(buffers.get(path)), None)
                    if buffer is None or _form(buffer) != _form(leaf):
                        check_warm(leaf.device)
                        self._copies[id(leaf)] = leaf
                    elif type(leaf) is Tensor and leaf.layout == torch.strided:
                        leaves[i] = buffer
                        targets.append(buffer)
                        sources.append(leaf)
                    else:
                        leaves[i] = buffer.copy_(leaf)
            states[key] = flat.structure.unflatten(leaves)
        copy_all(targets, sources)
        return states


def _form(tensor: Any) -> tuple[Any, ...]:
    placements = getattr(tensor, "placements", None)
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout, type(tensor), placements
