"""Writes LLVM IR with Python's operators.

Arithmetic on a `Value` appends an instruction to its function. Python numbers become constants of
the other operand's type, and a pointer plus an integer moves by bytes.
"""

import contextlib
import dataclasses
import functools
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

_BITS = {"float": 32, "half": 16, "bfloat": 16, "ptr": 64}


@dataclasses.dataclass(frozen=True)
class Type:
    """A scalar type, or a vector of them: `F32 * 16`."""

    element: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def __mul__(self, lanes: int) -> "Type":
        return Type(self.element, lanes)

    @property
    def size(self) -> int:
        """Bytes in one element."""
        return (_BITS.get(self.element) or int(self.element[1:])) // 8

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        element = "f32" if self.element == "float" else self.element
        return f"v{self.lanes}{element}" if self.lanes else element


I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F16, BF16, F32, PTR, VOID = map(Type, ("half", "bfloat", "float", "ptr", "void"))

type Operand = Value | float


def _arithmetic(integer: str, real: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        if left.type == PTR:
            return left.fn.emit(PTR, f"getelementptr i8, {left}, {left.fn.const(I64, right)}")
        name = real if left.type.element == "float" else integer
        return left.fn.emit(left.type, f"{name} {left}, {left.fn.const(left.type, right).name}")

    return apply


def _comparison(test: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        other = left.fn.const(left.type, right).name
        return left.fn.emit(I1 * left.type.lanes, f"icmp {test} {left}, {other}")

    return apply


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A register or a constant. Comparisons are signed; `>>`, `//` and `%` are unsigned."""

    fn: "Function"
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and")
    __or__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("slt")
    __ge__ = _comparison("sge")
    __gt__ = _comparison("sgt")
    equals = _comparison("eq")
    differs = _comparison("ne")

    def cast(self, how: str, element: Type) -> "Value":
        """Converts each lane with the instruction `how`."""
        target = element * self.type.lanes
        return self if target == self.type else self.fn.emit(target, f"{how} {self} to {target}")

    def view(self, element: Type) -> "Value":
        """The same bits as a vector of other elements, or as another scalar."""
        target = element * (self.type.lanes * self.type.size // element.size)
        return self.fn.emit(target, f"bitcast {self} to {target}")

    def min(self, other: Operand) -> "Value":
        return self.fn.overloaded("smin", self, self.fn.const(self.type, other))

    def max(self, other: Operand) -> "Value":
        return self.fn.overloaded("smax", self, self.fn.const(self.type, other))

    def choose(self, yes: "Value", no: Operand) -> "Value":
        return self.fn.emit(yes.type, f"select {self}, {yes}, {self.fn.const(yes.type, no)}")

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        order = self.fn.vector(I32, lanes)
        return self.fn.emit(
            self.type * len(lanes), f"shufflevector {self}, {other or self}, {order}"
        )

    def splat(self, lanes: int) -> "Value":
        one = self.fn.emit(self.type * 1, f"insertelement {self.type * 1} poison, {self}, i32 0")
        return one.shuffle([0] * lanes)

    def reduce(self, how: str) -> "Value":
        name, scalar = f"llvm.vector.reduce.{how}.{self.type.suffix}", self.type * 0
        if how == "fadd":
            return self.fn.call(name, scalar, self.fn.const(F32, -0.0), self, flags="reassoc")
        return self.fn.call(name, scalar, self)

    def load(self, kind: Type) -> "Value":
        return self.fn.emit(kind, f"load {kind}, {self}, align 1")

    def store(self, value: "Value") -> None:
        self.fn.emit(VOID, f"store {value}, {self}, align 1")

    def prefetch(self, keep: bool = True) -> None:
        """Never faults, so the address may lie past the array. `keep`: in the outer caches too."""
        hints = (self.fn.const(I32, n) for n in (0, 3 * keep, 1))
        self.fn.call("llvm.prefetch.p0", VOID, self, *hints)


class Variable:
    """A value that changes; LLVM keeps it in a register."""

    def __init__(self, start: Value) -> None:
        self._type, self._cell = start.type, start.fn.allocate(start.type)
        self.set(start)

    def get(self) -> Value:
        return self._cell.load(self._type)

    def set(self, value: Value) -> None:
        self._cell.store(value)


type Cells = dict[tuple[int, ...], Variable]  # the sums of a tile, by their places in it


class Module:
    def __init__(self) -> None:
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self.functions)])


class Function:
    """A function being written. One that returns a pointer returns null at its end."""

    def __init__(self, module: Module, name: str, result: Type, *arguments: Type) -> None:
        self.module, self.name, self._result = module, name, result
        self.arguments = [Value(self, kind, f"%a{i}") for i, kind in enumerate(arguments)]
        self._stack: list[str] = []
        self._lines: list[str] = []
        module.functions.append(self)

    def __str__(self) -> str:
        head = f"define {self._result} @{self.name}({', '.join(map(str, self.arguments))})"
        end = "ret void" if self._result == VOID else "ret ptr null"
        return "\n".join([head + " noinline nounwind {", *self._stack, *self._lines, end, "}"])

    def emit(self, result: Type, instruction: str) -> Value:
        name = f"%v{len(self._lines)}"
        self._lines.append(instruction if result == VOID else f"{name} = {instruction}")
        return Value(self, result, name)

    def const(self, kind: Type, number: Operand) -> Value:
        if isinstance(number, Value):
            return number
        text = _literal(kind, number)
        return Value(self, kind, f"splat ({kind.element} {text})" if kind.lanes else text)

    def vector(self, element: Type, numbers: Sequence[float]) -> Value:
        items = ", ".join(f"{element} {_literal(element, number)}" for number in numbers)
        return Value(self, element * len(numbers), f"<{items}>")

    def symbol(self, name: str) -> Value:
        return Value(self, PTR, f"@{name}")

    def allocate(self, kind: Type, count: int = 1) -> Value:
        """Stack memory, aligned to a cache line."""
        name = f"%s{len(self._stack)}"
        self._stack.append(f"{name} = alloca {kind}, i32 {count}, align 64")
        return Value(self, PTR, name)

    def call(self, callee: str | Value, result: Type, *arguments: Value, flags: str = "") -> Value:
        """Calls a pointer, or by name an intrinsic, a C function or one of this module."""
        if isinstance(callee, str):
            if all(function.name != callee for function in self.module.functions):
                kinds = ", ".join(str(argument.type) for argument in arguments)
                self.module.declarations[callee] = f"declare {result} @{callee}({kinds})"
            callee = self.symbol(callee)
        listed = ", ".join(map(str, arguments))
        return self.emit(result, f"call {flags} {result} {callee.name}({listed})")

    def overloaded(self, intrinsic: str, *arguments: Value) -> Value:
        kind = arguments[0].type
        return self.call(f"llvm.{intrinsic}.{kind.suffix}", kind, *arguments)

    def fma(self, left: Value, right: Value, total: Value) -> Value:
        return self.overloaded("fma", left, right, total)

    def copy(self, target: Value, source: Value, size: Value) -> None:
        self.call("llvm.memcpy.p0.p0.i64", VOID, target, source, size, self.const(I1, 0))

    def fence(self) -> None:
        """Keeps LLVM from starting later loads early, which would spill the sums."""
        self.emit(VOID, 'call void asm sideeffect "", "~{memory}"()')

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"b{len(self._lines)}"
        self._lines += [f"br {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self._lines += [f"br label %{label}.end", f"{label}.end:"]

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        label = f"b{len(self._lines)}"
        self._lines += [f"br label %{label}", f"{label}:"]
        with self.when(condition()):
            yield
            self._lines += [f"br label %{label}", f"{label}.unreached:"]

    @contextlib.contextmanager
    def loop(self, stop: Operand, step: int = 1, start: Operand = 0) -> Iterator[Value]:
        counter = Variable(self.const(I64, start))
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)


def add_up(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)


def _literal(kind: Type, number: float) -> str:
    if kind.element == "float":  # written as the bits of the equal double
        return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
    if kind == PTR:
        return f"inttoptr (i64 {number} to ptr)"
    return str(int(number))
