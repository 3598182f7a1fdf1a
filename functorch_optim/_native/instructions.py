"""LLVM's instructions for one typed operation, on a scalar or on a vector."""

import struct
from collections.abc import Sequence

import torch

from .platform import math_function
from .text import TYPES, Function, vector_of
from .values import Value

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_ON_INTEGERS = {
    **{name: name for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    "shr": "ashr",
    "div": "sdiv",
    "fmod": "srem",
}
_INTRINSICS = (
    "fma",
    "sqrt",
    "fabs",
    "floor",
    "ceil",
    "trunc",
    "roundeven",
    "copysign",
    "smax",
    "smin",
)
_QUIET_NAN_IN_BFLOAT16 = 0x7FC0


def constant(dtype: torch.dtype, number: float, width: int) -> str:
    # LLVM takes the bits of a double for either precision.
    text = "0x" + struct.pack(">d", number).hex() if dtype.is_floating_point else str(int(number))
    return f"splat ({TYPES[dtype]} {text})" if width else text


def computed(code: Function, value: Value, operands: Sequence[str], width: int) -> str:
    """Add the instructions for a value, and return its register."""
    operation = value.operation
    if operation == "constant":
        return constant(value.dtype, value.literal, width)
    source = value.operands[0].dtype
    given = vector_of(TYPES[source], width)
    result = vector_of(TYPES[value.dtype], width)
    if operation == "select":
        return code.value(
            f"select {given} {operands[0]}, {result} {operands[1]}, {result} {operands[2]}"
        )
    if operation in COMPARISONS:
        return code.value(f"{_predicate(operation, source)} {given} {operands[0]}, {operands[1]}")
    if operation == "bitcast":
        return code.value(f"bitcast {given} {operands[0]} to {result}")
    if operation == "cast":
        return _cast(code, operands[0], source, value.dtype, width)
    if operation == "widen":
        return _widened(code, operands[0], source, width)
    if operation == "narrow":
        return _narrowed(code, operands[0], value.dtype, width)
    if operation == "fneg":
        return code.value(f"fneg {given} {operands[0]}")
    if operation in _INTRINSICS:
        name = f"{operation}.{suffix_of(source, width)}"
        return code.intrinsic(name, result, *[(given, x) for x in operands])
    instructions = _ON_FLOATS if source.is_floating_point else _ON_INTEGERS
    if operation in instructions:
        return code.value(f"{instructions[operation]} {given} {operands[0]}, {operands[1]}")
    return _from_the_math_library(code, value, operands, width)


def suffix_of(dtype: torch.dtype, width: int) -> str:
    """How the name of an intrinsic says which type it is for."""
    scalar = f"f{8 * dtype.itemsize}" if dtype.is_floating_point else TYPES[dtype]
    return f"v{width}{scalar}" if width else scalar


def _predicate(comparison: str, dtype: torch.dtype) -> str:
    if dtype.is_floating_point:  # Only "not equal" is true of a NaN.
        return "fcmp une" if comparison == "ne" else f"fcmp o{comparison}"
    if comparison in ("eq", "ne"):
        return f"icmp {comparison}"
    return f"icmp u{comparison}" if dtype is torch.bool else f"icmp s{comparison}"


def _cast(code: Function, x: str, source: torch.dtype, dtype: torch.dtype, width: int) -> str:
    given = vector_of(TYPES[source], width)
    result = vector_of(TYPES[dtype], width)
    grows = source.itemsize < dtype.itemsize
    if dtype is torch.bool:
        return code.value(f"{_predicate('ne', source)} {given} {x}, zeroinitializer")
    if source is torch.bool:
        instruction = "uitofp" if dtype.is_floating_point else "zext"
    elif source.is_floating_point and dtype.is_floating_point:
        instruction = "fpext" if grows else "fptrunc"
    elif source.is_floating_point:
        # LLVM leaves the result undefined where it does not fit. This makes it some fixed number.
        return code.value(f"freeze {result} {code.value(f'fptosi {given} {x} to {result}')}")
    elif dtype.is_floating_point:
        instruction = "sitofp"
    else:
        instruction = "sext" if grows else "trunc"
    return code.value(f"{instruction} {given} {x} to {result}")


def _widened(code: Function, x: str, source: torch.dtype, width: int) -> str:
    shorts, halves, words, floats = (vector_of(t, width) for t in ("i16", "half", "i32", "float"))
    if source is torch.float16:
        half = code.value(f"bitcast {shorts} {x} to {halves}")
        return code.value(f"fpext {halves} {half} to {floats}")
    low = code.value(f"zext {shorts} {x} to {words}")
    high = code.value(f"shl {words} {low}, {constant(torch.int32, 16, width)}")
    return code.value(f"bitcast {words} {high} to {floats}")


def _narrowed(code: Function, x: str, dtype: torch.dtype, width: int) -> str:
    """It rounds to the nearest value, and of two such to the even one."""
    shorts, halves, words, floats = (vector_of(t, width) for t in ("i16", "half", "i32", "float"))
    if dtype is torch.float16:
        half = code.value(f"fptrunc {floats} {x} to {halves}")
        return code.value(f"bitcast {halves} {half} to {shorts}")

    def with_number(instruction: str, word: str, number: int) -> str:
        return code.value(f"{instruction} {words} {word}, {constant(torch.int32, number, width)}")

    bits = code.value(f"bitcast {floats} {x} to {words}")
    is_odd = with_number("and", with_number("lshr", bits, 16), 1)
    raised = code.value(f"add {words} {with_number('add', bits, 0x7FFF)}, {is_odd}")
    rounded = with_number("lshr", raised, 16)
    is_nan = code.value(f"fcmp uno {floats} {x}, {x}")
    nan = constant(torch.int32, _QUIET_NAN_IN_BFLOAT16, width)
    high = code.value(f"select {vector_of('i1', width)} {is_nan}, {words} {nan}, {words} {rounded}")
    return code.value(f"trunc {words} {high} to {shorts}")


def _from_the_math_library(
    code: Function, value: Value, operands: Sequence[str], width: int
) -> str:
    scalar = TYPES[value.dtype]
    address = math_function(value.operation + ("f" if value.dtype is torch.float32 else ""))
    if not width:
        return code.call(address, scalar, *[(scalar, x) for x in operands])
    arrays = [code.array(scalar, width) for _ in operands]
    for array, x in zip(arrays, operands, strict=True):
        code.write(scalar, x, array, 0, width)
    with code.loop(0, width) as lane:
        arguments = [(scalar, code.read(scalar, array, lane)) for array in arrays]
        code.write(scalar, code.call(address, scalar, *arguments), arrays[0], lane)
    return code.read(scalar, arrays[0], 0, width)
