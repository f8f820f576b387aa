"""The integer dot products of each instruction set. All sum neighbours into a wider lane."""

from jaxint4.ops.cpu.ir import I8, I16, I32, Value

# The inputs that the bytes of an octet's words hold: low nibbles then high, or word by word.
BYTE_ORDER = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3, 4, 6, 5, 7)}


def nibbles(word: Value) -> list[Value]:
    """The low half of each byte, then the high half."""
    return [(word >> shift) & 0x0F0F0F0F for shift in (0, 4)]


def look_up(table: list[int], codes: Value) -> Value:
    """Replaces each byte, which is under 16, by its entry."""
    size = _bits(codes) // 8
    name = "avx512.pshuf.b.512" if size == 64 else "avx2.pshuf.b"
    entries = codes.fn.vector(I8, table * (size // 16))
    return codes.fn.call(f"llvm.x86.{name}", I8 * size, entries, codes.view(I8)).view(I32)


def add_quads(total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds four products of bytes to each 32-bit lane. Needs `Processor.has_byte_dot`."""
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
