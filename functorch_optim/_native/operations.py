"""ATen's pointwise operations as typed ones, with the arithmetic of torch's kernels for a CPU."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node, map_arg

from .._tracing.graph_analysis import name_of
from .instructions import COMPARISONS
from .values import HALVES, Unsupported, Value, Values

_COPIES = ("clone", "_to_copy", "alias", "detach")
_FILLED_WITH = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
}
_FILLS = ("full", "full_like", "new_full", "scalar_tensor", "fill")
_LOGICAL = {"logical_and": "and", "logical_or": "or", "logical_xor": "xor"}
_ON_BITS = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "roundeven"}
_MATH_LIBRARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf"),
    *("sin", "cos", "tan", "atan", "atan2", "sinh", "cosh", "tanh", "asinh"),
)
_OTHER_NAMES = {
    "add_": "add",
    "sgn": "sign",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
}


def lowered(values: Values, node: Node, known: Mapping[Node, Value]) -> Value:
    """The value of one element of a node's result. It raises `Unsupported` if it has no rule."""
    name = name_of(node)
    name = _OTHER_NAMES.get(name, name)
    result = node.meta["val"]
    if not isinstance(result, torch.Tensor) or not result.is_cpu:
        raise Unsupported(str(node.target))
    dtype = result.dtype
    value_of: Any = known.__getitem__
    arguments: Any = map_arg(node.args, value_of)
    if name == "clamp" and any(isinstance(x, float) and math.isnan(x) for x in node.args):
        raise Unsupported("a bound of NaN")  # torch 2.11 ignores it, and 2.13 returns NaN.
    if name in _COPIES:
        return values.cast(arguments[0], dtype)
    if node.target is torch.ops.aten.view.dtype and arguments[0].dtype.itemsize == dtype.itemsize:
        if torch.bool in (dtype, arguments[0].dtype):
            raise Unsupported(f"{node.target} of flags")
        return values.make("bitcast", dtype, arguments[0])
    if name in _FILLED_WITH:
        return values.number(_FILLED_WITH[name], dtype)
    if name in _FILLS:
        return values.cast(arguments[-1], dtype)
    if name in ("copy", "copy_"):
        return values.cast(arguments[1], dtype)
    if name == "where":
        return values.make(
            "select", dtype, arguments[0], *[values.cast(x, dtype) for x in arguments[1:]]
        )
    if name == "masked_fill":
        return values.make(
            "select", dtype, arguments[1], values.cast(arguments[2], dtype), arguments[0]
        )
    if name in _LOGICAL:
        return values.make(_LOGICAL[name], dtype, *[values.cast(x, dtype) for x in arguments])
    if name == "logical_not":
        return values.make("xor", dtype, values.cast(arguments[0], dtype), values.number(1, dtype))

    examples: Any = map_arg(node.args, lambda operand: operand.meta["val"])
    common = dtype
    if name in COMPARISONS or node.target is torch.ops.aten.add_.Tensor:
        common = torch.result_type(*examples[:2])
    elif name in ("isnan", "isinf", "signbit"):
        common = examples[0].dtype
    elif name == "nan_to_num" and dtype in HALVES:  # Its largest value is not that of float32.
        raise Unsupported(f"{node.target} in {dtype}")
    if name in COMPARISONS:
        arguments = [values.cast(x, common) for x in arguments]
    arithmetic = Arithmetic(values, torch.float32 if common in HALVES else common)
    try:
        found = arithmetic.apply(name, arguments, node.kwargs)
    except Unsupported:
        raise Unsupported(f"{node.target} in {common}") from None
    return values.cast(found, dtype)


class Arithmetic:
    """Operations in one dtype. Each public method is named as in ATen, and takes its arguments."""

    def __init__(self, values: Values, dtype: torch.dtype) -> None:
        self._values = values
        self._dtype = dtype
        self._is_float = dtype.is_floating_point

    def apply(self, name: str, arguments: Any, options: Mapping[str, Any]) -> Value:
        operands = [None if x is None else self._of(x) for x in arguments]
        given: Any = operands
        if name in COMPARISONS:
            return self._is(given[0], name, given[1])
        if name in _ON_BITS and not self._is_float:
            return self._make(_ON_BITS[name], *given)
        if self._dtype is torch.bool:
            return self._on_flags(name, given, options)
        if name in _ROUNDINGS and not options:
            return self._make(_ROUNDINGS[name], *given) if self._is_float else given[0]
        if name in _MATH_LIBRARY and self._is_float:
            return self._make(name, *given)
        method: Callable[..., Value] | None = getattr(self, name, None)
        if method is None or name == "apply" or name.startswith("_"):
            raise Unsupported
        return method(*given, **options)

    def _on_flags(self, name: str, flags: list[Value], options: Mapping[str, Any]) -> Value:
        if name == "bitwise_not":
            return self._make("xor", flags[0], 1)
        if name not in ("add", "maximum", "mul", "minimum") or options or len(flags) != 2:
            raise Unsupported
        return self._make("or" if name in ("add", "maximum") else "and", *flags)

    def _of(self, x: Value | float) -> Value:
        if not isinstance(x, Value | int | float):
            raise Unsupported
        return self._values.cast(x, self._dtype)

    def _make(self, operation: str, *operands: Value | float) -> Value:
        return self._values.make(operation, self._dtype, *map(self._of, operands))

    def _is(self, first: Value, comparison: str, second: Value | float) -> Value:
        return self._values.make(comparison, torch.bool, first, self._of(second))

    def _flag(self, operation: str, first: Value, second: Value) -> Value:
        return self._values.make(operation, torch.bool, first, second)

    def _where(self, flag: Value, first: Value | float, second: Value | float) -> Value:
        return self._values.make("select", self._dtype, flag, self._of(first), self._of(second))

    def _floats_only(self, operation: str, *operands: Value | float) -> Value:
        if not self._is_float:
            raise Unsupported
        return self._make(operation, *operands)

    def _product_plus(self, first: Value, second: Value | float, term: Value) -> Value:
        """torch's vector code rounds this only once."""
        if self._is_float:
            return self._make("fma", first, second, term)
        return self._make("add", self._make("mul", first, second), term)

    def add(self, x: Value, y: Value, alpha: Value | float = 1) -> Value:
        return self._make("add", x, y) if _is_number(alpha, 1) else self._product_plus(y, alpha, x)

    def sub(self, x: Value, y: Value, alpha: Value | float = 1) -> Value:
        if _is_number(alpha, 1):
            return self._make("sub", x, y)
        return self._product_plus(y, self.neg(self._of(alpha)), x)

    def rsub(self, x: Value, y: Value, alpha: Value | float = 1) -> Value:
        return self.sub(y, x, alpha)

    def mul(self, x: Value, y: Value) -> Value:
        return self._make("mul", x, y)

    def div(self, x: Value, y: Value, rounding_mode: str | None = None) -> Value:
        if rounding_mode == "floor":
            return self.floor_divide(x, y)
        if not self._is_float:
            return self._make("div", x, self._divisor(y))
        quotient = self._make("div", x, y)
        return quotient if rounding_mode is None else self._make("trunc", quotient)

    def _divisor(self, y: Value) -> Value:
        """The processor would end the process at an integer's division by zero."""
        if not (self._is_float or (y.operation == "constant" and y.literal > 0)):
            raise Unsupported
        return y

    def fmod(self, x: Value, y: Value) -> Value:
        return self._make("fmod", x, self._divisor(y))

    def _has_other_sign(self, rest: Value, y: Value) -> Value:
        signs_differ = self._flag("xor", self._is(rest, "lt", 0), self._is(y, "lt", 0))
        return self._flag("and", self._is(rest, "ne", 0), signs_differ)

    def remainder(self, x: Value, y: Value) -> Value:
        rest = self.fmod(x, y)
        return self._where(self._has_other_sign(rest, y), self.add(rest, y), rest)

    def floor_divide(self, x: Value, y: Value) -> Value:
        rest = self.fmod(x, y)
        quotient = self._make("div", self.sub(x, rest), y)
        quotient = self._where(
            self._has_other_sign(rest, y), self._make("sub", quotient, 1), quotient
        )
        if not self._is_float:
            return quotient
        floor = self._make("floor", quotient)
        is_rounded_down = self._is(self.sub(quotient, floor), "gt", 0.5)
        whole = self._where(is_rounded_down, self._make("add", floor, 1), floor)
        exact = self._make("div", x, y)
        signed = self._where(self._is(quotient, "ne", 0), whole, self._make("copysign", 0, exact))
        return self._where(self._is(y, "eq", 0), exact, signed)

    def addcmul(self, x: Value, first: Value, second: Value, value: float = 1) -> Value:
        scaled = first if value == 1 else self._make("mul", value, first)
        return self._product_plus(scaled, second, x)

    def addcdiv(self, x: Value, top: Value, bottom: Value, value: float = 1) -> Value:
        return self.add(x, self._floats_only("div", self._make("mul", value, top), bottom))

    def lerp(self, start: Value, end: Value, weight: Value) -> Value:
        """It begins from the nearer end, so that a weight of 1 gives `end` exactly."""
        is_small = self._is(self.abs(weight), "lt", 0.5)
        factor = self._where(is_small, weight, self._make("sub", weight, 1))
        return self._product_plus(factor, self.sub(end, start), self._where(is_small, start, end))

    def neg(self, x: Value) -> Value:
        return self._make("fneg", x) if self._is_float else self._make("sub", 0, x)

    def abs(self, x: Value) -> Value:
        return self._make("fabs", x) if self._is_float else self._make("smax", x, self.neg(x))

    def sign(self, x: Value) -> Value:
        return self._where(self._is(x, "gt", 0), 1, self._where(self._is(x, "lt", 0), -1, 0))

    def copysign(self, x: Value, y: Value) -> Value:
        return self._floats_only("copysign", x, y)

    def signbit(self, x: Value) -> Value:
        return self._is(self._make("copysign", 1, x) if self._is_float else x, "lt", 0)

    def isnan(self, x: Value) -> Value:
        return self._is(x, "ne", x)

    def isinf(self, x: Value) -> Value:
        return self._is(self._floats_only("fabs", x), "eq", math.inf)

    def _best(self, x: Value, comparison: str, y: Value) -> Value:
        """A NaN in either wins."""
        best = self._where(self._is(y, comparison, x), y, x)
        is_a_number = y.operation == "constant" and not math.isnan(y.literal)
        return best if is_a_number else self._where(self.isnan(y), y, best)

    def maximum(self, x: Value, y: Value) -> Value:
        return self._best(x, "gt", y) if self._is_float else self._make("smax", x, y)

    def minimum(self, x: Value, y: Value) -> Value:
        return self._best(x, "lt", y) if self._is_float else self._make("smin", x, y)

    def clamp(self, x: Value, least: Value | None = None, most: Value | None = None) -> Value:
        raised = x if least is None else self.maximum(x, least)
        return raised if most is None else self.minimum(raised, most)

    def relu(self, x: Value) -> Value:
        return self.maximum(x, self._of(0))

    def nan_to_num(
        self,
        x: Value,
        nan: Value | None = None,
        posinf: Value | None = None,
        neginf: Value | None = None,
    ) -> Value:
        if not self._is_float:
            return x
        largest = torch.finfo(self._dtype).max
        result = self._where(self.isnan(x), nan or 0, x)
        result = self._where(self._is(x, "eq", math.inf), posinf or largest, result)
        return self._where(self._is(x, "eq", -math.inf), neginf or -largest, result)

    def sqrt(self, x: Value) -> Value:
        return self._floats_only("sqrt", x)

    def reciprocal(self, x: Value) -> Value:
        return self._floats_only("div", 1, x)

    def rsqrt(self, x: Value) -> Value:
        return self.reciprocal(self.sqrt(x))

    def sigmoid(self, x: Value) -> Value:
        return self.reciprocal(self._make("add", 1, self._floats_only("exp", self.neg(x))))

    def pow(self, x: Value, exponent: Value) -> Value:
        """For these constant exponents, torch has formulas of their own."""
        formulas: dict[float, Callable[[], Value]] = {
            2: lambda: self.mul(x, x),
            3: lambda: self.mul(self.mul(x, x), x),
            0.5: lambda: self.sqrt(x),
            -0.5: lambda: self.rsqrt(x),
            -1: lambda: self.reciprocal(x),
            -2: lambda: self.reciprocal(self.mul(x, x)),
        }
        if exponent.operation == "constant" and exponent.literal in formulas:
            return formulas[exponent.literal]()
        return self._floats_only("pow", x, exponent)

    def bitwise_not(self, x: Value) -> Value:
        return self._make("xor", x, -1)

    def _shifted(self, operation: str, x: Value, count: Value, otherwise: Value | int) -> Value:
        """LLVM leaves a shift by too many bits undefined, where torch shifts all of them out."""
        bits = 8 * self._dtype.itemsize
        if self._is_float:
            raise Unsupported
        if count.operation == "constant" and 0 <= count.literal < bits:
            return self._make(operation, x, count)
        is_in_range = self._is(self._make("and", count, -bits), "eq", 0)
        return self._where(is_in_range, self._make(operation, x, count), otherwise)

    def bitwise_left_shift(self, x: Value, count: Value) -> Value:
        return self._shifted("shl", x, count, 0)

    def bitwise_right_shift(self, x: Value, count: Value) -> Value:
        return self._shifted("shr", x, count, self._make("shr", x, 8 * self._dtype.itemsize - 1))


def _is_number(x: Value | float, number: float) -> bool:
    if isinstance(x, Value):
        return bool(x.operation == "constant" and x.literal == number)
    return x == number
