"""Generated code's view of the operands, and the arithmetic that both loops share."""

import math

from jaxint4.models.config import Attention
from jaxint4.ops.cpu import floats
from jaxint4.ops.cpu.ir import F32, I1, I32, I64, Value
from jaxint4.ops.cpu.job import Job


class Heads:
    """A head is one long float32 vector, which LLVM cuts to fit the registers.

    A token is an index into [batch, time], flattened.
    """

    def __init__(self, record: Value, config: Attention, dtype: str) -> None:
        self.config, self._dtype, self.job = config, dtype, Job(record)
        self._kind = floats.STORAGE[dtype] * config.head_dim
        self.stride = self._kind.size * config.head_dim
        self.time, self.slots, self.tiles = self.job.rows, self.job.depth, self.job.spans
        operands = self.job.strip(self.time * 0, 4).leaves
        self._positions, self._turns, self._keys, self._values = operands

    def position(self, token: Value) -> Value:
        return (self._positions + token * 4).load(I32).cast("sext", I64)

    def visible(self, position: Value) -> tuple[Value, Value]:
        """The first slot that a token sees, and the one after its last."""
        stop = (position + 1).max(0).min(self.slots)
        return (stop - (self.config.window or stop)).max(0), stop

    def cache(self, row: Value, head: Value) -> tuple[Value, Value]:
        """The addresses of the keys and values that a query head reads."""
        group = self.config.heads // self.config.kv_heads
        start = (row * self.config.kv_heads + head // group) * self.slots * self.stride
        return self._keys + start, self._values + start

    def load(self, address: Value) -> Value:
        return floats.widen(address.load(self._kind))

    def query(self, token: Value, head: Value) -> Value:
        """Scaled so that scores are powers of two."""
        return self._rotated(token, head) * (self.config.scale * math.log2(math.e))

    def write_result(self, token: Value, head: Value, mixed: Value, total: Value) -> None:
        share = total.fn.emit(F32, f"fdiv float 1.0, {total.name}").splat(self.config.head_dim)
        target = self.job.result + (token * self.config.heads + head) * self.stride
        target.store(floats.narrow(mixed * share, self._dtype))

    def write_cache(self, token: Value) -> None:
        fn, config, position = token.fn, self.config, self.position(token)
        with fn.when((position >= 0) & (position < self.slots)), fn.loop(config.kv_heads) as head:
            keys, values = self.cache(token // self.time, head * (config.heads // config.kv_heads))
            key = self._rotated(token, head + config.heads)
            value = self._given(token, head + config.heads + config.kv_heads).load(self._kind)
            (keys + position * self.stride).store(floats.narrow(key, self._dtype))
            (values + position * self.stride).store(value)

    def _given(self, token: Value, index: Value) -> Value:
        """A token's queries, keys and values lie in one row."""
        count = self.config.heads + 2 * self.config.kv_heads
        return self.job.x + (token * count + index) * self.stride

    def _rotated(self, token: Value, index: Value) -> Value:
        x, half = self.load(self._given(token, index)), self.config.head_dim // 2
        turns = (self._turns + token * (8 * half)).load(x.type)  # cosines, then sines
        low, high = [*range(half)], [*range(half, 2 * half)]
        partners = x.shuffle(high + low) * x.fn.vector(F32, [-1] * half + [1] * half)
        return x * turns.shuffle(low + low) + partners * turns.shuffle(high + high)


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
