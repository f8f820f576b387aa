"""Three ways to multiply an octet of activations by a vector of channels.

Each takes the octet in `steps`. A step multiplies decoded weights by a broadcast part of x, once
for each of `places`: the digit positions in fixed point, and otherwise 1.
"""

import contextlib
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxint4.ops.cpu import integers
from jaxint4.ops.cpu.ir import BF16, F32, I8, I16, I32, I64, Cells, Function, Value, add_up
from jaxint4.ops.matmul.cpu.activations import unit_of
from jaxint4.ops.matmul.cpu.kernel import Kernel
from jaxint4.ops.matmul.cpu.packed import Panel

Factor = list[Value]  # one vector, or for digits one for each half of the octet


class Floats:
    """float32 multiply-adds, for any weight and any x."""

    steps, places = 8, 1

    def __init__(self, fn: Function, kernel: Kernel) -> None:
        self.fn, self.kernel, self.lanes = fn, kernel, kernel.lanes

    def start(self, zeros: Value, x: Value, place: int) -> Value:
        """The sum before a span's first step; `x` is the row's prepared span."""
        return self.fn.const(F32 * self.lanes, 0)

    def decode(self, panel: Panel, words: list[Value], step: int, zeros: Value) -> Factor:
        return [panel.level(words, step, zeros)]

    def broadcast(self, octet: Value, step: int, place: int = 0) -> Factor:
        return [(octet + 4 * step).load(F32).splat(self.lanes)]

    def add_product(self, total: Value, weights: Factor, x: Factor) -> Value:
        return self.fn.fma(weights[0], x[0], total)

    @contextlib.contextmanager
    def octets(self, sums: Cells) -> Iterator[tuple[Value, Cells]]:
        """Loops over a span, giving each octet's number and the sums to add its products to."""
        with self.fn.loop(self.kernel.span_octets) as i:
            yield i, sums

    def finish(self, sums: list[Value], x: Value) -> Value:
        """Returns a span's unscaled sum, given one sum for each place."""
        return sums[0]


class Pairs(Floats):
    """bfloat16 dot products with float32 sums: two inputs a step, for bfloat16 x."""

    steps = 4

    def decode(self, panel: Panel, words: list[Value], step: int, zeros: Value) -> Factor:
        packing = self.kernel.packing
        if packing.has_zeros:  # five bits of code - zero index the table
            nibbles = (words[0] >> 4 * (step % 2)) & 0x0F0F0F0F
            codes = (nibbles.view(I8) - (zeros * 0x01010101).view(I8)).view(I32) >> 8 * (step // 2)
            levels: list[float] = [*range(16), *range(-16, 0)]
        else:
            codes, levels = words[0] >> 4 * step, [*(packing.levels or range(-8, 8))] * 2
        table = self.fn.vector(I16, np.array(levels, jnp.bfloat16).view(np.int16).tolist())
        return [self.fn.call("llvm.x86.avx512.permvar.hi.512", I16 * 32, table, codes.view(I16))]

    def add_product(self, total: Value, weights: Factor, x: Factor) -> Value:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return self.fn.call(name, total.type, total, weights[0].view(BF16), x[0].view(BF16))


class Digits(Floats):
    """Byte dot products of integer codes with x in fixed point: the least decoding of all.

    Everything up to the span's sum is exact, zero points included.
    """

    steps = 1

    def __init__(self, fn: Function, kernel: Kernel) -> None:
        super().__init__(fn, kernel)
        self.places = kernel.digits
        self._record = kernel.span_octets * kernel.octet_bytes

    def start(self, zeros: Value, x: Value, place: int) -> Value:
        return integers.short_pairs(
            zeros, (x + (self._record + 4 * place)).load(I32).splat(self.lanes)
        )

    def decode(self, panel: Panel, words: list[Value], step: int, zeros: Value) -> Factor:
        return words if len(words) == 2 else integers.nibbles(words[0])

    def broadcast(self, octet: Value, step: int, place: int = 0) -> Factor:
        return [(octet + (8 * place + half)).load(I32).splat(self.lanes) for half in (0, 4)]

    def add_product(self, total: Value, weights: Factor, x: Factor) -> Value:
        for half in zip(weights, x, strict=True):
            total = integers.add_products(total, *half)
        return total

    @contextlib.contextmanager
    def octets(self, sums: Cells) -> Iterator[tuple[Value, Cells]]:
        count = self.fn.const(I64, self.kernel.span_octets)
        with integers.summing(sums, count, self.kernel.processor) as step:
            yield step

    def finish(self, sums: list[Value], x: Value) -> Value:
        low, high = (
            add_up(s << 8 * i for i, s in enumerate(half)) for half in (sums[:2], sums[2:])
        )
        shift = self.fn.const(F32 * self.lanes, 65536)
        total = self.fn.fma(high.cast("sitofp", F32), shift, low.cast("sitofp", F32))
        return total * unit_of(x, self.kernel).view(F32).splat(self.lanes)


def arithmetic_of(fn: Function, kernel: Kernel) -> Floats:
    return {"floats": Floats, "pairs": Pairs, "digits": Digits}[kernel.arithmetic](fn, kernel)
