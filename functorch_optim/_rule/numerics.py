"""The one place that decides precision."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._compat.devices import uploaded
from .._compat.stacks import bitcast
from .._compat.torch_private import in_forward_mode, inside_func_transform, is_traced


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a leaf's updates and moments: a bf16 second moment cannot decay at 0.999."""
    if dtype.is_complex:
        return dtype
    return torch.float64 if dtype == torch.float64 else torch.float32


def promote(tensor: Tensor) -> Tensor:
    """The tensor in its working dtype."""
    dtype = working_dtype(tensor.dtype)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def rounded_at_random(x: Tensor, dtype: torch.dtype, uniform: Tensor) -> Tensor:
    """A float32 `x`, moved up or down to a value of a half-precision dtype, without bias.

    A derivative passes as if nothing had been rounded.
    """
    if dtype is torch.bfloat16 and x.dtype is torch.float32:
        rounded = _with_low_bits_dropped(x.detach(), uniform)
    else:
        rounded = _rounded_to_grid(x.detach(), torch.finfo(dtype), uniform)
    if not is_differentiated(x):
        return rounded
    return rounded + torch.where(x.isfinite(), x - x.detach(), 0.0)


def _with_low_bits_dropped(x: Tensor, uniform: Tensor) -> Tensor:
    """bf16 is the upper half of a float32, so a carry from the lower half rounds away from zero."""
    bits = bitcast(x + 0.0, torch.int32)  # The sum makes 0 of -0.
    chance = (uniform * 2.0**16).int()
    # For either sign, a small number from `uniform` then rounds up.
    carried = bits + torch.where(bits < 0, chance, chance ^ 0xFFFF)
    return torch.where(x != x, x, bitcast(carried & -0x10000, torch.float32))


def _rounded_to_grid(x: Tensor, grid: torch.finfo, uniform: Tensor) -> Tensor:
    """It works by arithmetic, because the compiler drops a cast down and up again."""
    # In float32, this has the spacing of `x` in `dtype`. The bounds keep the next line exact.
    twin = x.abs().clamp(max(grid.tiny, 2.0**-110), 2.0**110) * (grid.eps * 2.0**23)
    spacing = torch.add(twin, twin, alpha=1.25 * 2.0**-24) - twin
    steps = x / spacing
    below = steps.floor()
    return (below + (steps - below > uniform).to(x.dtype)) * spacing


def scalar_dtype(device: torch.device) -> torch.dtype:
    """The dtype of hyperparameters and bias corrections. Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def in_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64, and on the CPU if its own device lacks that."""
    has_float64 = scalar_dtype(tensor.device) == torch.float64
    return (tensor if has_float64 else tensor.cpu()).double()


def as_scalar(value: Tensor | float, device: torch.device) -> Tensor:
    """A number or a one-element tensor as a 0-d tensor, without waiting for a GPU."""
    dtype = scalar_dtype(device)
    if isinstance(value, Tensor):
        return uploaded(value.reshape(()), device, dtype)
    return torch.full((), value, dtype=dtype, device=device)


def initial_dtype(value: float | Tensor, device: torch.device) -> torch.dtype:
    """For scalar state: an `int` becomes an integer count, a `float` keeps full precision."""
    is_whole = (
        not value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, int)
    )
    return torch.int64 if is_whole else scalar_dtype(device)


def initial_scalar(value: float | Tensor, device: torch.device) -> Tensor:
    dtype = initial_dtype(value, device)
    if isinstance(value, Tensor):
        return uploaded(value.reshape(()), device, dtype).clone()
    return torch.full((), value, dtype=dtype, device=device)


def _is_dual(x: Tensor) -> bool:
    return in_forward_mode() and unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]


def is_differentiated(x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    return x.requires_grad or inside_func_transform() or _is_dual(x)


def safe_sqrt(x: Tensor) -> Tensor:
    """The square root, with a derivative of 0 instead of infinity at 0.

    Use it in a rule wherever the argument can be exactly 0, such as a second moment.
    The value is that of `torch.sqrt`.

    Args:
        x: A tensor without negative elements.

    Examples:
        >>> torch.func.grad(fo.safe_sqrt)(torch.tensor(0.0))
        tensor(0.)
    """
    if not is_differentiated(x):
        return x.sqrt()
    zero = x == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, x).sqrt())


def safe_divide(top: Tensor, bottom: Tensor, otherwise: float = 0.0) -> Tensor:
    """`top / bottom`, or `otherwise` where `bottom` is 0, with a finite derivative."""
    zero = bottom == 0
    return torch.where(zero, otherwise, top / torch.where(zero, 1.0, bottom))


def squares_by_size(x: Tensor) -> tuple[Tensor, Tensor]:
    """Terms for two sums that float32 can hold: ordinary squares, and huge ones scaled down."""
    is_huge = x.abs() > 2.0**40
    ordinary, huge = torch.where(is_huge, 0.0, x), torch.where(is_huge, x, 0.0) * 2.0**-80
    return ordinary * ordinary, huge * huge


def norm_from(squares: Tensor, huge_squares: Tensor) -> Tensor:
    """The norm from those two sums. Apple's GPUs have them in float32, which cannot hold 2^160."""
    return safe_sqrt(squares + huge_squares * 2.0**80 * 2.0**80)


def decomposed(factor: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    """A factor of the matrix, without a derivative: there is none at a repeated eigenvalue.

    LAPACK raises on a NaN, which would end a step half way, so that gives a factor of NaNs.
    """
    finite = matrix.isfinite().all()
    return torch.where(finite, factor(torch.where(finite, matrix.detach(), 0.0)), torch.nan)


def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """`torch.lerp`, which Inductor would compile with a branch on the weight inside the loop."""
    if torch.compiler.is_compiling():
        return lerp_by_products(start, end, weight)
    return torch.lerp(start, end, weight)


def lerp_by_products(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """Exact at both ends, like torch's."""
    return (start - start * weight) + end * weight


def average_square(average: Tensor, x: Tensor, beta: Tensor, one_minus_beta: Tensor) -> Tensor:
    """`beta * average + (1 - beta) * x^2`, in torch's order of operations.

    `x` is scaled before it is squared, which keeps a spike of 3e19 finite in float32. And an
    average that does overflow stays infinite, where a `lerp` would make it NaN.
    """
    decayed, weight = average * beta, one_minus_beta
    if is_traced() or decayed.shape != x.shape:
        return torch.addcmul(decayed, x * weight, x)
    # The same arithmetic with less memory traffic, which the compiler finds by itself.
    if weight.ndim or not weight.is_cpu or weight.requires_grad or _is_dual(weight):
        return decayed.addcmul_(x * weight, x)
    return decayed.addcmul_(x, x, value=weight.item())
