"""Writing a function in LLVM's textual form. A width of 0 stands for a scalar."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch

ENTRY = "@entry"
HELPER = "@helper"
# Half precision is only stored and selected, so its bits stand for it.
TYPES = {
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "i16",
    torch.bfloat16: "i16",
    torch.float32: "float",
    torch.float64: "double",
}
_ATTRIBUTES = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'

Operand: TypeAlias = str | int  # A register, or a constant.


class Source(NamedTuple):
    """A function that is called `ENTRY`, and perhaps one called `HELPER`."""

    text: str
    declarations: frozenset[str]


def vector_of(scalar_type: str, width: int) -> str:
    return f"<{width} x {scalar_type}>" if width else scalar_type


def in_memory(dtype: torch.dtype) -> str:
    return "i8" if dtype is torch.bool else TYPES[dtype]


class Function:
    """The instructions of a function without a result, in the order in which they are added."""

    def __init__(self, name: str, parameters: str) -> None:
        self._head = f"define void {name}({parameters}) {_ATTRIBUTES}"
        self._arrays: list[str] = []
        self._lines: list[str] = []
        self._declarations: set[str] = set()
        self._block = "start"
        self._names = 0

    def _name(self) -> str:
        self._names += 1
        return f"n{self._names}"

    def value(self, instruction: str) -> str:
        register = f"%{self._name()}"
        self._lines.append(f"{register} = {instruction}")
        return register

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def integer(self, operation: str, first: Operand, second: Operand) -> str:
        return self.value(f"{operation} i64 {first}, {second}")

    def array(self, scalar_type: str, length: int) -> str:
        """Memory on the stack."""
        register = f"%{self._name()}"
        self._arrays.append(f"{register} = alloca [{length} x {scalar_type}], align 64")
        return register

    def at(self, scalar_type: str, pointer: str, index: Operand) -> str:
        return self.value(f"getelementptr {scalar_type}, ptr {pointer}, i64 {index}")

    def read(self, scalar_type: str, pointer: str, index: Operand, width: int = 0) -> str:
        address = self.at(scalar_type, pointer, index)
        return self.value(f"load {vector_of(scalar_type, width)}, ptr {address}, align 1")

    def write(
        self, scalar_type: str, x: Operand, pointer: str, index: Operand, width: int = 0
    ) -> None:
        address = self.at(scalar_type, pointer, index)
        self.do(f"store {vector_of(scalar_type, width)} {x}, ptr {address}, align 1")

    def load(self, dtype: torch.dtype, pointer: str, index: Operand, width: int = 0) -> str:
        """`read` for the elements of a tensor."""
        x = self.read(in_memory(dtype), pointer, index, width)
        if dtype is torch.bool:
            return self.value(f"icmp ne {vector_of('i8', width)} {x}, zeroinitializer")
        return x

    def store(
        self, dtype: torch.dtype, x: str, pointer: str, index: Operand, width: int = 0
    ) -> None:
        if dtype is torch.bool:
            x = self.value(f"zext {vector_of('i1', width)} {x} to {vector_of('i8', width)}")
        self.write(in_memory(dtype), x, pointer, index, width)

    def copy(self, target: str, source: str, size: Operand) -> None:
        arguments = ("ptr", target), ("ptr", source), ("i64", size), ("i1", 0)
        self.intrinsic("memcpy.p0.p0.i64", "void", *arguments)

    def zero(self, target: str, size: Operand) -> None:
        self.intrinsic(
            "memset.p0.i64", "void", ("ptr", target), ("i8", 0), ("i64", size), ("i1", 0)
        )

    def broadcast(self, scalar_type: str, x: Operand, width: int) -> str:
        vector = vector_of(scalar_type, width)
        first = self.value(f"insertelement {vector} poison, {scalar_type} {x}, i32 0")
        lanes = f"{vector_of('i32', width)} zeroinitializer"
        return self.value(f"shufflevector {vector} {first}, {vector} poison, {lanes}")

    def call(self, callee: Operand, result_type: str, *arguments: tuple[str, Operand]) -> str:
        """The callee is a name, a register or an address."""
        if isinstance(callee, int):
            callee = self.value(f"inttoptr i64 {callee} to ptr")
        listed = ", ".join(f"{kind} {x}" for kind, x in arguments)
        instruction = f"call {result_type} {callee}({listed})"
        if result_type != "void":
            return self.value(instruction)
        self.do(instruction)
        return ""

    def intrinsic(self, name: str, result_type: str, *arguments: tuple[str, Operand]) -> str:
        types = ", ".join(kind for kind, _ in arguments)
        self._declarations.add(f"declare {result_type} @llvm.{name}({types})")
        return self.call(f"@llvm.{name}", result_type, *arguments)

    def smaller(self, first: Operand, second: Operand) -> str:
        return self.intrinsic("smin.i64", "i64", ("i64", first), ("i64", second))

    def _begin(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    @contextlib.contextmanager
    def loop(self, start: Operand, end: Operand, step: int = 1) -> Iterator[str]:
        """It gives the index, as a `for` over `range` does."""
        name = self._name()
        entered_from = self._block
        self.do(f"br label %{name}.test")
        self._begin(f"{name}.test")
        index = self.value(f"phi i64 [{start}, %{entered_from}], [%{name}.index, %{name}.next]")
        goes_on = self.integer("icmp slt", index, end)
        self.do(f"br i1 {goes_on}, label %{name}.body, label %{name}.end")
        self._begin(f"{name}.body")
        yield index
        self.do(f"br label %{name}.next")
        self._begin(f"{name}.next")
        self.do(f"%{name}.index = add i64 {index}, {step}")
        self.do(f"br label %{name}.test")
        self._begin(f"{name}.end")

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        name = self._name()
        self.do(f"br i1 {condition}, label %{name}.then, label %{name}.end")
        self._begin(f"{name}.then")
        yield
        self.do(f"br label %{name}.end")
        self._begin(f"{name}.end")

    def leave_if(self, condition: str) -> None:
        name = self._name()
        self.do(f"br i1 {condition}, label %{name}.leave, label %{name}.stay")
        self._begin(f"{name}.leave")
        self.do("ret void")
        self._begin(f"{name}.stay")

    def source(self, helper: "Function | None" = None) -> Source:
        text = "\n".join(
            [self._head + " {", "start:", *self._arrays, *self._lines, "ret void", "}"]
        )
        if helper is None:
            return Source(text, frozenset(self._declarations))
        other = helper.source()
        return Source(f"{other.text}\n{text}", other.declarations | self._declarations)
