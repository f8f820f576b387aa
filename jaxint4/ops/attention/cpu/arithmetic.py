"""The arithmetic that the attention kernels share.

The loops for many queries hold one query in each vector lane, so their matrices are [..., query].
"""

import math

from jaxint4.ops.cpu.ir import BF16, F32, I1, I32, Operand, Type, Value, Variable

SLOTS = 32  # keys in one step of the online softmax
_UNSEEN = -1e30  # finite, so that a block with nothing visible gives no NaN


class Softmax:
    """The online softmax in base 2: scores are already multiplied by log2(e)."""

    def __init__(self, zero: Value) -> None:
        self._kind = zero.type
        self.peak, self.total = Variable(zero + _UNSEEN), Variable(zero)

    def add(self, scores: Value) -> Value:
        """Turns scores [SLOTS, query] into weights. Returns the factor for the sums so far."""
        fn, kind, pitch = scores.fn, self._kind, 4 * self._kind.lanes
        old_peak = self.peak.get()
        with fn.loop(SLOTS * pitch, pitch) as at:
            self.peak.set(larger((scores + at).load(kind), self.peak.get()))
        decay = power_of_two(old_peak - self.peak.get())
        self.total.set(self.total.get() * decay)
        with fn.loop(SLOTS * pitch, pitch) as at:
            weights = power_of_two((scores + at).load(kind) - self.peak.get())
            (scores + at).store(weights)
            self.total.set(self.total.get() + weights)
        return decay


def multiply(
    target: Value,
    shape: tuple[int, int, int],
    left: tuple[Value, int, int],
    right: tuple[Value, int],
    decay: Operand | None,
    lanes: int,
    *,
    paired: bool = False,
) -> None:
    """target[rows, columns] = decay * itself + left[rows, depth] @ right[depth, columns].

    Args:
        shape: Rows, depth and columns.
        left, right: An address, the bytes between rows and, for `left`, those between columns.
        decay: None overwrites the target.
        lanes: The float32 values in one SIMD register.
        paired: Each four bytes of the factors are two bfloat16 numbers, of neighbouring depths.
    """
    fn, (rows, depth, columns) = target.fn, shape
    kind: Type = F32 * math.gcd(columns, 2 * lanes)
    step = math.gcd(rows, lanes // 2)  # sums that the registers hold
    with fn.loop(rows, step) as top, fn.loop(columns, kind.lanes) as column:
        homes = [target + ((top + r) * columns + column) * 4 for r in range(step)]
        factor = _part(decay, column, kind)
        sums = [Variable(h.load(kind) * factor if factor else fn.const(kind, 0)) for h in homes]
        with fn.loop(depth) as i:
            vector = (right[0] + i * right[1] + column * 4).load(kind)
            corner = left[0] + top * left[1] + i * left[2]
            for r, cell in enumerate(sums):
                number = (corner + r * left[1]).load(F32).splat(kind.lanes)
                cell.set((_add_pairs if paired else fn.fma)(number, vector, cell.get()))
        for home, cell in zip(homes, sums, strict=True):
            home.store(cell.get())


def pair(low: Value, high: Value) -> Value:
    """Rounds finite numbers to bfloat16, two in each lane."""
    low, high = (part.view(I32) + 0x8000 for part in (low, high))
    return low >> 16 | high & -0x10000


def _add_pairs(left: Value, right: Value, total: Value) -> Value:
    """For two whole registers."""
    low, high = (
        total.fn.call(
            "llvm.x86.avx512bf16.dpbf16ps.512",
            F32 * 16,
            total.shuffle(half),
            *(factor.shuffle(half).view(BF16) for factor in (left, right)),
        )
        for half in (range(16), range(16, 32))
    )
    return low.shuffle(range(32), high)


def _part(decay: Operand | None, column: Value, kind: Type) -> Operand | None:
    """The factors for some of the columns."""
    if not isinstance(decay, Value) or decay.type == kind:
        return decay
    spare = column.fn.allocate(decay.type)
    spare.store(decay)
    return (spare + column * 4).load(kind)


def larger(value: Value, floor: Value) -> Value:
    """The maximum, which keeps a NaN in `value`."""
    is_less = value.fn.emit(I1 * value.type.lanes, f"fcmp olt {value}, {floor.name}")
    return is_less.choose(floor, value)


def power_of_two(power: Value) -> Value:
    """For powers up to 0. From -127 down, exactly zero."""
    fn, kind = power.fn, power.type
    power = larger(power, fn.const(kind, -127))
    whole = fn.overloaded("rint", power)
    fraction, series = (power - whole) * math.log(2), fn.const(kind, 1 / math.factorial(6))
    for order in reversed(range(6)):
        series = fn.fma(series, fraction, fn.const(kind, 1 / math.factorial(order)))
    # Adding 2 ** 23 leaves the biased exponent in the low bits.
    return series * ((whole + (127 + 2.0**23)).view(I32) << 23).view(F32)
