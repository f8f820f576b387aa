"""Generated code's view of the new tokens and of the cache."""

import dataclasses
import math

import numpy as np

from jaxint4.core.formats.rotation import hadamard
from jaxint4.ops.attention.cache import LARGEST_CODE, SLOTS_PER_BLOCK, spread_block
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.cpu.arithmetic import larger
from jaxint4.ops.cpu import floats
from jaxint4.ops.cpu.ir import BF16, F32, I8, I16, I32, I64, Type, Value
from jaxint4.ops.cpu.job import Job


@dataclasses.dataclass(frozen=True)
class Types:
    """What a kernel is compiled for, besides the layer's settings."""

    activations: str
    cache: str
    has_centres: bool
    ring: int | None  # the count of slots, if they wrap around


@dataclasses.dataclass(frozen=True)
class Store:
    """The keys or the values of one head of one sequence, by position. See `LayerCache`."""

    dtype: str
    dim: int
    ring: int | None
    numbers: Value
    scales: Value | None = None
    centres: Value | None = None

    @property
    def stride(self) -> int:
        return self.dim * _element(self.dtype).size

    def read(self, slot: Value, first: Value | int = 0, count: int | None = None) -> Value:
        """Some of a slot's channels in float32, without their scale and centre."""
        kind = _element(self.dtype) * (count or self.dim)
        stored = (self.address(slot) + first * kind.size).load(kind)
        return stored.cast("sitofp", F32) if self.scales else floats.widen(stored)

    def address(self, slot: Value) -> Value:
        return self.numbers + self._wrapped(slot) * self.stride

    def prefetch(self, address: Value) -> None:
        """Fetches one slot's worth of bytes."""
        for line in range(0, self.stride, 64):
            (address + line).prefetch()

    def scale(self, slot: Value, count: int) -> Value:
        assert self.scales
        return floats.widen((self.scales + self._wrapped(slot) * 2).load(I16 * count))

    def centre(self, slot: Value) -> Value:
        assert self.centres
        return (self.centres + slot // SLOTS_PER_BLOCK * (4 * self.dim)).load(F32 * self.dim)

    def decode(self, slot: Value) -> Value:
        head = self.read(slot)
        if self.scales:
            head *= self.scale(slot, 1).shuffle([0] * self.dim)
        return head + self.centre(slot) if self.centres else head

    def bfloat16(self, slot: Value) -> Value:
        """For a processor that has bfloat16 instructions."""
        if self.dtype == "bfloat16":
            return self.address(slot).load(I16 * self.dim)
        return self.decode(slot).cast("fptrunc", BF16).view(I16)

    def write(self, slot: Value, head: Value) -> None:
        if not self.scales:
            self.address(slot).store(floats.narrow(head, self.dtype))
            return
        fn = slot.fn
        if self.centres:
            head -= self.centre(slot)
        # The sum keeps a NaN that the maximum drops.
        largest = fn.overloaded("fabs", head).reduce("fmax") + (head * 0).reduce("fadd")
        scale = floats.narrow((largest / LARGEST_CODE).splat(1), "bfloat16")
        (self.scales + self._wrapped(slot) * 2).store(scale)
        step = larger(floats.widen(scale), fn.const(F32 * 1, float(np.finfo(np.float32).tiny)))
        codes = fn.overloaded("rint", head / step.shuffle([0] * self.dim))
        for bound, limit in (("maxnum", -LARGEST_CODE), ("minnum", LARGEST_CODE)):
            codes = fn.overloaded(bound, codes, fn.const(codes.type, limit))
        self.address(slot).store(codes.cast("fptosi", I32).cast("trunc", I8))

    def _wrapped(self, slot: Value) -> Value:
        return slot % self.ring if self.ring else slot


class Heads:
    """A head is one long float32 vector, which LLVM cuts to fit the registers.

    A token is an index into [batch, time], flattened.
    """

    def __init__(self, record: Value, config: Attention, types: Types) -> None:
        self.config, self.types, self.job = config, types, Job(record)
        self.group = config.heads // config.kv_heads
        self._kind = floats.STORAGE[types.activations] * config.head_dim
        self._stride, self._is_quantized = self._kind.size * config.head_dim, types.cache == "int8"
        self.time, self.slots = self.job.rows, self.job.depth
        self.end = self.slots * 0 + 2**31 - 1 if types.ring else self.slots  # of the positions held
        count = 4 + 2 * self._is_quantized + types.has_centres
        self._positions, self._cos_sin, *self._cache = self.job.strip(self.time * 0, count).leaves

    def position(self, token: Value) -> Value:
        return (self._positions + token * 4).load(I32).cast("sext", I64)

    def visible(self, position: Value) -> tuple[Value, Value]:
        """The first slot that a token sees, and the one after its last."""
        stop = (position + 1).max(0).min(self.end)
        return (stop - (self.config.window or stop)).max(0), stop

    def cache(self, row: Value, kv_head: Value) -> tuple[Store, Store]:
        dtype, dim = self.types.cache, self.config.head_dim
        before = (row * self.config.kv_heads + kv_head) * self.slots
        slot_bytes = *[dim * _element(dtype).size] * 2, 2, 2
        starts = [a + before * size for a, size in zip(self._cache, slot_bytes, strict=False)]
        if self.types.has_centres:
            starts.append(self._cache[4] + before // SLOTS_PER_BLOCK * (4 * dim))
        keys, values = (Store(dtype, dim, self.types.ring, *starts[i::2]) for i in range(2))
        return keys, values

    def query(self, token: Value, head: Value) -> Value:
        """Returns a query after RoPE, scaled for a softmax in base 2."""
        return self._rotated(token, head) * (self.config.scale * math.log2(math.e))

    def write_result(self, token: Value, head: Value, mixed: Value, total: Value) -> None:
        share = (total.fn.const(F32, 1) / total).splat(self.config.head_dim)
        target = self.job.result + (token * self.config.heads + head) * self._stride
        target.store(floats.narrow(mixed * share, self.types.activations))

    def write_cache(self, token: Value, kv_head: Value, start: Value, stop: Value) -> None:
        """Stores the token's key and value, if its position is in this range of slots."""
        config, position = self.config, self.position(token)
        with token.fn.when((position >= start) & (position < stop.min(self.end))):
            keys, values = self.cache(token // self.time, kv_head)
            keys.write(position, self._rotated(token, kv_head + config.heads))
            values.write(position, self._given(token, kv_head + config.heads + config.kv_heads))

    def _given(self, token: Value, index: Value) -> Value:
        """A token's queries, keys and values lie in one row."""
        count = self.config.heads + 2 * self.config.kv_heads
        return floats.widen((self.job.x + (token * count + index) * self._stride).load(self._kind))

    def _rotated(self, token: Value, index: Value) -> Value:
        x, half = self._given(token, index), self.config.head_dim // 2
        cos_sin = (self._cos_sin + token * (8 * half)).load(x.type)  # cosines, then sines
        low, high = [*range(half)], [*range(half, 2 * half)]
        partners = x.shuffle(high + low) * x.fn.vector(F32, [-1] * half + [1] * half)
        x = x * cos_sin.shuffle(low + low) + partners * cos_sin.shuffle(high + high)
        return _spread(x) if self._is_quantized else x


def _element(dtype: str) -> Type:
    return I8 if dtype == "int8" else floats.STORAGE[dtype]


def _spread(x: Value) -> Value:
    """`cache.spread`, as the fast Walsh-Hadamard transform of the signed channels."""
    lanes, size = range(x.type.lanes), spread_block(x.type.lanes)
    x *= x.fn.vector(F32, [hadamard(size)[lane % size, 0] for lane in lanes])
    for bit in (1 << stage for stage in range(size.bit_length() - 1)):
        signs = x.fn.vector(F32, [-1 if lane & bit else 1 for lane in lanes])
        x = x.fn.fma(x, signs, x.shuffle([lane ^ bit for lane in lanes]))
    return x
