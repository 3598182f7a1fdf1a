"""Every use of a private torch name. `tests/test_torch_private.py` pins each one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

WRAPPER_SEGMENTS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors in one call, and on a GPU in few launches."""
    if targets:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def inside_func_transform() -> bool:
    """Whether `torch.func.grad`, `vmap` or one of their kin is running."""
    return bool(torch._C._are_functorch_transforms_active())


def inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """The backend that `torch.compile` uses by default."""
    compiled: Callable[..., Any] = torch._dynamo.lookup_backend("inductor")(graph, examples)
    return compiled


def mark_dynamic(tensor: Tensor, dims: Sequence[int]) -> None:
    """Ask the compiler not to specialise on these sizes."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def version(tensor: Tensor) -> int:
    """A number that every in-place write raises."""
    return int(tensor._version)


def is_fsdp1_piece(param: Tensor) -> bool:
    """Whether FSDP1 has flattened this parameter."""
    return hasattr(param, "_is_flat_param") or hasattr(param, "_fsdp_flattened")
