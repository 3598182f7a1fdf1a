"""Compressing the state of plain functions, whose tree keeps its structure.

A tensor counts as a parameter's if its path ends in that name. In int8 it becomes one matrix, whose
rows each hold a block's codes and then the bytes of its scale.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.stacks import bitcast
from .._precision import int8_blocks
from .._precision.formats import INT8_STATE, format_for
from .._precision.random_bits import RANDOM_KEY, bits_like, uniform
from .._rule.numerics import promote, rounded_at_random, working_dtype
from .._rule.objective import SCALARS
from .._rule.partial_derivatives import without_derivative
from .._tracing.graph_analysis import made_from_weights
from .._tracing.hooks import stand_in
from .._tracing.tracer import Tracer, Untraceable, trace
from .._trees.leaves import Leaves
from .._trees.shards import as_shard_of, local
from .._trees.structure import Flat, Tree, flatten
from .stage import Stage

_WIDTH = int8_blocks.BLOCK + 4


def _packed(values: Tensor, bits: Tensor | None) -> Tensor:
    codes, scales = int8_blocks.encoded(values, bits)
    return torch.cat([int8_blocks.in_blocks(codes).to(torch.int8), bitcast(scales, torch.int8)], 1)


def _unpacked(packed: Tensor, like: Tensor) -> Tensor:
    codes, scales = torch.split(packed, [int8_blocks.BLOCK, 4], 1)
    values = int8_blocks.decoded(codes, bitcast(scales.reshape(-1).clone(), torch.float32))
    return int8_blocks.shaped_like(values, like)


def _is_packed(value: Any, like: Any) -> bool:
    if not (isinstance(value, Tensor) and isinstance(like, Tensor) and like.is_floating_point()):
        return False
    blocks = -(-like.numel() // int8_blocks.BLOCK)
    return value.dtype == torch.int8 and value.shape == (blocks, _WIDTH)


def in_format_of(saved: Any, first: Tensor, compresses: bool = False) -> Any:
    """A saved tensor, compressed or expanded to be like the first value at its place."""
    if _is_packed(saved, first):
        return _unpacked(saved, first).to(first.dtype if compresses else working_dtype(first.dtype))
    if _is_packed(first, saved):
        return _packed(saved, None)
    if not isinstance(saved, Tensor):
        return saved
    # Otherwise it keeps its dtype, which the functions may have widened since `init`.
    widens = saved.dtype == torch.bfloat16 and first.dtype.itemsize > 2
    narrows = compresses and first.dtype == torch.bfloat16
    return saved.to(first.dtype) if widens or narrows else saved


def _owned(stage: Stage, leaves: Leaves, state: Flat) -> Iterator[tuple[int, int, bool]]:
    """Each place in the state that belongs to a chosen leaf, that leaf, and if it gets int8."""
    own = [i for i in stage.member_leaves() if i in stage.stored_as and leaves.tensors[i].ndim]
    chosen = {leaves.names[i]: i for i in own}
    for place, (path, value) in enumerate(zip(state.paths, state.values, strict=True)):
        names = [".".join(map(str, path[cut:])) for cut in range(len(path) + 1)]
        found = [chosen[name] for name in names if name in chosen]
        if found and isinstance(value, Tensor):
            param = leaves.tensors[found[0]]
            in_blocks = format_for(stage.stored_as[found[0]], [], param).in_blocks
            yield place, found[0], in_blocks and local(param) is param


def compressed(stage: Stage, leaves: Leaves, first: Tree) -> Tree:
    """The first state in its formats. What is made from the weights gets their working dtype."""
    flat = flatten(first)
    values, copies = list(flat.values), _made_from_weights(stage, leaves)
    for place, leaf, in_blocks in _owned(stage, leaves, flat):
        value = values[place]
        if value.is_floating_point() and value.shape == leaves.tensors[leaf].shape:
            if copies is None or str(flat.paths[place]) in copies:
                values[place] = promote(value)
            else:
                values[place] = _packed(value, None) if in_blocks else value.to(torch.bfloat16)
    return flat.structure.unflatten(values)


def _made_from_weights(stage: Stage, leaves: Leaves) -> set[Any] | None:
    """The paths of that state, or `None` if the functions cannot be traced."""
    plain, members, meta, firsts = stage.plain, stage.members, torch.device("meta"), []
    assert plain is not None

    def inputs(tracer: Tracer, name: str) -> list[Tensor]:
        """One input stands for all leaves: only what is computed from it matters."""
        source = stand_in(tracer, name, (), torch.float32, meta)
        return [source.expand(tensor.shape).contiguous() for tensor in leaves.tensors]

    def tensors_by_path(state: Tree) -> dict[str, Tensor]:
        flat = flatten(state)
        pairs = zip(flat.paths, flat.values, strict=True)
        return {str(path): value for path, value in pairs if isinstance(value, Tensor)}

    def init(tracer: Tracer) -> Any:
        firsts.append(plain.init(leaves.subtree(inputs(tracer, "param"), members)))
        return tensors_by_path(firsts[0])

    def update(tracer: Tracer) -> Any:
        flat = flatten(firsts[0])
        old = [
            tracer.input(value, f"state.{path}") if isinstance(value, Tensor) else value
            for path, value in zip(flat.paths, flat.values, strict=True)
        ]
        arguments = inputs(tracer, "grad"), flat.structure.unflatten(old), inputs(tracer, "param")
        return tensors_by_path(plain.call(leaves, members, *arguments, {}, None)[1])

    try:
        first, step = (trace(function, meta, lenient=True) for function in (init, update))
    except Untraceable:
        return None
    return made_from_weights(first, step, step.outputs)


def call_compressed(
    stage: Stage,
    leaves: Leaves,
    updates: Sequence[Tensor],
    state: Tree,
    params: Sequence[Tensor] | None,
    extras: Mapping[str, Any],
    on: Tensor | None,
    scalars: Mapping[str, Tensor],
) -> tuple[dict[int, Tensor | None], Tree]:
    """`PlainFunctions.call` on stored state. `scalars` are the stage's at this step."""
    assert stage.plain is not None
    if not stage.stored_as:
        extras = {**extras, SCALARS: scalars}
        return stage.plain.call(leaves, stage.members, updates, state, params, extras, on)
    leaves, old = leaves._replace(tensors=list(updates)), flatten(state)
    values, stored = list(old.values), []
    for place, leaf, in_blocks in _owned(stage, leaves, old):
        value, like = values[place], updates[leaf]
        is_narrow = value.dtype == torch.bfloat16 and value.shape == like.shape
        if _is_packed(value, like) if in_blocks else is_narrow:
            values[place] = (_unpacked(value, like) if in_blocks else value).to(like.dtype)
            stored.append((place, leaf, in_blocks))
    seen = old.structure.unflatten(values)
    returned, state = stage.plain.call(leaves, stage.members, updates, seen, params, extras, on)
    new = flatten(state)
    values = list(new.values)
    for place, leaf, in_blocks in stored:
        like, shard = updates[leaf], local(values[place], updates[leaf]).float()
        bits = bits_like(like, scalars[RANDOM_KEY][leaf], place + 1)
        if in_blocks:
            value = _packed(shard, bits)
            update = returned[leaf]
            if update is not None and not stage.partial_derivative:
                returned[leaf] = without_derivative(update, [shard], INT8_STATE)
        else:
            value = as_shard_of(
                rounded_at_random(shard, torch.bfloat16, uniform(bits)).bfloat16(), like
            )
        before = old.values[place]
        values[place] = value if on is None else torch.where(on.to(value.device), value, before)
    return returned, new.structure.unflatten(values)
