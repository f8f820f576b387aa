"""The loops of `packed`. A tile is 32 queries of one head, one in each vector lane."""

import contextlib
import math
from collections.abc import Iterator

from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.cpu.arithmetic import SLOTS, Softmax, multiply, power_of_two
from jaxint4.ops.cpu.ir import F32, I32, I64, Function, Operand, Value
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.cpu.processor import Processor

_LANES, _PITCH = F32 * SLOTS, 4 * SLOTS


class Tile:
    """Generated code's view of the operands, which are float32[batch, time, heads, dim]."""

    def __init__(self, record: Value, operands: int, config: Attention, host: Processor) -> None:
        self.fn, self.job, self.config, self.dim = record.fn, Job(record), config, config.head_dim
        self.time, self._lanes = self.job.rows, host.lanes
        leaves = self.job.strip(self.time * 0, operands - 1).leaves
        self._keys, self._values, self._segments, *self.kept = leaves
        self.pitch, self.kv_pitch = (4 * self.dim * n for n in (config.heads, config.kv_heads))
        self.to_log2 = config.scale * math.log2(math.e)

    def place(self, row: Value, head: Value, start: Value) -> None:
        """Moves to the tile whose first query is at `start`."""
        self._row, self._head, self._start = row, head, start
        self.offset = (row * self.time + start) * self.pitch + head * (4 * self.dim)
        self.totals_offset = ((row * self.config.heads + head) * self.time + start) * 4

    def gather(self, array: Value, factor: float = 1.0) -> Value:
        """Returns the tile's part of an array as [dim, query], times a factor."""
        fn, transposed = self.fn, self.fn.allocate(_LANES, self.dim)
        with fn.loop(SLOTS) as lane, fn.loop(self.dim) as d:
            number = (array + self.offset + lane * self.pitch + d * 4).load(F32)
            (transposed + d * _PITCH + lane * 4).store(number * factor)
        return transposed

    def scatter(self, array: Value, transposed: Value) -> None:
        with self.fn.loop(SLOTS) as lane, self.fn.loop(self.dim) as d:
            number = (transposed + d * _PITCH + lane * 4).load(F32)
            (array + self.offset + lane * self.pitch + d * 4).store(number)

    def zeros(self) -> Value:
        transposed = self.fn.allocate(_LANES, self.dim)
        with self.fn.loop(self.dim) as d:
            (transposed + d * _PITCH).store(self.fn.const(_LANES, 0))
        return transposed

    @contextlib.contextmanager
    def blocks(self, queries: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Loops over the visible blocks: first slot, keys, values and scores [key, query]."""
        fn, config = self.fn, self.config
        segments = self._segments + self._row * self.time * 4
        own = (segments + self._start * 4).load(I32 * SLOTS)
        index = self._start.cast("trunc", I32).splat(SLOTS) + fn.vector(I32, range(SLOTS))
        low, high = own.reduce("smin"), own.reduce("smax")
        first = (self._start + 1 - config.window).max(0) if config.window else fn.const(I64, 0)
        scores, kv_head = (
            fn.allocate(_LANES, SLOTS),
            self._head // (config.heads // config.kv_heads),
        )
        with fn.loop(self._start + SLOTS, SLOTS, first // SLOTS * SLOTS) as base:
            theirs = (segments + base * 4).load(I32 * SLOTS)
            with fn.when((theirs.reduce("smax") >= low) & (high >= theirs.reduce("smin"))):
                offset = (self._row * self.time + base) * self.kv_pitch + kv_head * (4 * self.dim)
                self.products(scores, self._keys + offset, queries)
                with fn.loop(SLOTS) as i:
                    distance = index - (base + i).cast("trunc", I32).splat(SLOTS)
                    seen = own.equals((segments + (base + i) * 4).load(I32).splat(SLOTS))
                    seen &= (distance >= 0) & (distance < (config.window or 2**31 - 1))
                    home = scores + i * _PITCH
                    home.store(seen.choose(home.load(_LANES), -math.inf))
                yield base, self._keys + offset, self._values + offset, scores

    def products(self, target: Value, block: Value, transposed: Value) -> None:
        """target[key, query] = block[key, dim] @ transposed[dim, query]."""
        shape = SLOTS, self.dim, SLOTS
        multiply(target, shape, (block, self.kv_pitch, 4), (transposed, _PITCH), None, self._lanes)

    def add_to_queries(self, target: Value, block: Value, weights: Value, decay: Operand) -> None:
        """target[dim, query] = decay * itself + block[key, dim].T @ weights[key, query]."""
        shape = self.dim, SLOTS, SLOTS
        multiply(target, shape, (block, 4, self.kv_pitch), (weights, _PITCH), decay, self._lanes)

    def add_to_keys(self, target: Value, weights: Value, array: Value) -> None:
        """target[key, dim] += weights[key, query] @ the tile's part of array[query, dim]."""
        shape, own = (SLOTS, SLOTS, self.dim), (array + self.offset, self.pitch)
        multiply(target, shape, (weights, _PITCH, 4), own, 1, self._lanes)


def forward(_: Function, fn: Function, host: Processor, config: Attention) -> None:
    """A task is one tile. It writes the result, and log2 of each query's softmax total."""
    tile, task = Tile(fn.arguments[0], 4, config, host), fn.arguments[1]
    job, heads, tiles = tile.job, config.heads, tile.time // SLOTS
    tile.place(task // tiles // heads, task // tiles % heads, task % tiles * SLOTS)
    queries, mixed = tile.gather(job.x, tile.to_log2), tile.zeros()
    softmax = Softmax(fn.const(_LANES, 0))
    with tile.blocks(queries) as (_base, _keys, values, scores):
        tile.add_to_queries(mixed, values, scores, softmax.add(scores))
    peak, total = softmax.peak.get(), softmax.total.get()
    share = fn.const(_LANES, 1) / total
    with fn.loop(tile.dim) as d:
        (mixed + d * _PITCH).store((mixed + d * _PITCH).load(_LANES) * share)
    tile.scatter(job.result, mixed)
    (job.scratch + tile.totals_offset).store(peak + fn.overloaded("log2", total))


def backward(_: Function, fn: Function, host: Processor, config: Attention) -> None:
    """A task is one head of one row. It writes the gradients of queries, then keys and values."""
    tile, task = Tile(fn.arguments[0], 7, config, host), fn.arguments[1]
    job, (log_totals, mixed, gradient) = tile.job, tile.kept
    width, vector = 4 * tile.dim, F32 * tile.dim
    key_sums = job.scratch + task * tile.time * (2 * width)
    with fn.loop(2 * tile.time) as slot:
        (key_sums + slot * width).store(fn.const(vector, 0))
    score_grads, means = fn.allocate(_LANES, SLOTS), fn.allocate(_LANES)
    with fn.loop(tile.time, SLOTS) as start:
        tile.place(task // tile.config.heads, task % tile.config.heads, start)
        queries, out_grads, sums = (
            tile.gather(job.x, tile.to_log2),
            tile.gather(gradient),
            tile.zeros(),
        )
        with fn.loop(SLOTS) as lane:
            at = tile.offset + lane * tile.pitch
            mean = ((mixed + at).load(vector) * (gradient + at).load(vector)).reduce("fadd")
            (means + lane * 4).store(mean)
        log_total = (log_totals + tile.totals_offset).load(_LANES)
        with tile.blocks(queries) as (base, keys, values, scores):
            tile.products(score_grads, values, out_grads)
            with fn.loop(SLOTS * _PITCH, _PITCH) as at:
                weights = power_of_two((scores + at).load(_LANES) - log_total)
                (scores + at).store(weights)
                excess = (score_grads + at).load(_LANES) - means.load(_LANES)
                (score_grads + at).store(weights * excess * tile.config.scale)
            tile.add_to_queries(sums, keys, score_grads, 1)
            tile.add_to_keys(key_sums + base * width, score_grads, job.x)
            tile.add_to_keys(key_sums + (tile.time + base) * width, scores, gradient)
        tile.scatter(job.result, sums)
