"""How a tensor's elements lie in its memory."""

import torch
from torch import Tensor


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The axes from the slowest in memory to the fastest."""
    strides = tensor.stride()
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill their memory without gaps or overlap, in any order of axes."""
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


def has_layout_of(like: Tensor, tensor: Tensor) -> bool:
    """Whether two tensors of one shape have each element at the same offset."""
    if like.is_contiguous():
        return tensor.is_contiguous()
    steps = zip(like.shape, like.stride(), tensor.stride(), strict=True)
    return all(size == 1 or first == second for size, first, second in steps)


def shaped_like(flat: Tensor, like: Tensor) -> Tensor:
    """A view of flat memory with the shape of `like`, and with its order of axes."""
    if like.is_contiguous():
        return flat if like.ndim == 1 else flat.view_as(like)
    order = memory_order(like)
    inverse = sorted(range(like.ndim), key=order.__getitem__)
    return flat.view([like.shape[axis] for axis in order]).permute(inverse)


def standalone(view: Tensor) -> Tensor:
    """The memory of a dense view as a tensor whose storage holds nothing else.

    Pickle and deepcopy take a view's whole storage, which for a pack they would do once a leaf.
    """
    if not (view.is_cpu or view.is_cuda):  # Elsewhere a pointer may not be an address.
        return view
    if not view.numel():  # torch.save takes all empty storages at one address for the same.
        return torch.empty_like(view)
    start = int(view.storage_offset()) * view.element_size()
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def require_memory(tensor: Tensor, what: str) -> None:
    """FSDP and offloading tools shrink a storage to nothing, and leave its tensors in place."""
    if tensor.numel() and not tensor.is_meta and not tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"The memory of {what} has been freed, so it cannot take part in a step."
        )
