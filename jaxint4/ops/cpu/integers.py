"""Integer dot products for each instruction set. Each adds adjacent products in a wider lane."""

import contextlib
from collections.abc import Iterator

from jaxint4.ops.cpu.ir import I8, I16, I32, Cells, Value, Variable
from jaxint4.ops.cpu.processor import Processor

# The inputs that the bytes of an octet's words hold: low nibbles then high, or word by word.
BYTE_ORDER = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3, 4, 6, 5, 7)}
_SHORT_OCTETS = 4  # how many can be summed in 16 bits, as nibbles times signed bytes


def nibbles(word: Value) -> list[Value]:
    """The low half of each byte, then the high half."""
    return [(word >> shift) & 0x0F0F0F0F for shift in (0, 4)]


def look_up(table: list[int], codes: Value) -> Value:
    """Replaces each byte, which is under 16, by its entry."""
    size = _bits(codes) // 8
    name = "avx512.pshuf.b.512" if size == 64 else "avx2.pshuf.b"
    entries = codes.fn.vector(I8, table * (size // 16))
    return codes.fn.call(f"llvm.x86.{name}", I8 * size, entries, codes.view(I8)).view(I32)


@contextlib.contextmanager
def summing(
    sums: Cells, octets: Value, processor: Processor, factor: int = 1
) -> Iterator[tuple[Value, Cells]]:
    """Loops over octets, giving each one's number and the cells for `add_products`.

    Without a byte dot product they are 16 bits wide, and are added to the sums, times
    `factor`, before they can overflow.
    """
    fn, short = octets.fn, I16 * (2 * processor.lanes)
    if processor.has_byte_dot:
        with fn.loop(octets) as i:
            yield i, sums
        return
    with fn.loop(octets, _SHORT_OCTETS) as start:
        shorts = {at: Variable(fn.const(short, 0)) for at in sums}
        with fn.loop(octets.min(start + _SHORT_OCTETS), start=start) as i:
            yield i, shorts
        for at, cell in sums.items():
            cell.set(cell.get() + short_pairs(shorts[at].get(), fn.const(short, factor)))


def add_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each lane, of 16 or 32 bits, the products of the bytes that lie in it."""
    if total.type.element == "i16":
        return total + byte_pairs(unsigned, signed)
    name = f"llvm.x86.avx512.vpdpbusd.{_bits(total)}"
    return total.fn.call(name, total.type, total, unsigned.view(I32), signed.view(I32))


def byte_pairs(unsigned: Value, signed: Value) -> Value:
    """Two products of bytes in each 16-bit lane. It saturates, so keep one side to four bits."""
    name = "avx512.pmaddubs.w.512" if _bits(signed) == 512 else "avx2.pmadd.ub.sw"
    kind = I16 * (_bits(signed) // 16)
    return signed.fn.call(f"llvm.x86.{name}", kind, unsigned.view(I8), signed.view(I8))


def short_pairs(left: Value, right: Value) -> Value:
    """Two products of signed 16-bit numbers in each 32-bit lane."""
    name = "avx512.pmaddw.d.512" if _bits(left) == 512 else "avx2.pmadd.wd"
    kind = I32 * (_bits(left) // 32)
    return left.fn.call(f"llvm.x86.{name}", kind, left.view(I16), right.view(I16))


def nearest(values: Value) -> Value:
    """Rounds float32 to int32, ties to even."""
    kind = I32 * values.type.lanes
    if kind.lanes == 8:
        return values.fn.call("llvm.x86.avx.cvt.ps2dq.256", kind, values)
    rest = (values.fn.const(*constant) for constant in ((kind, 0), (I16, -1), (I32, 4)))
    return values.fn.call("llvm.x86.avx512.mask.cvtps2dq.512", kind, values, *rest)


def _bits(vector: Value) -> int:
    return 8 * vector.type.size * vector.type.lanes
