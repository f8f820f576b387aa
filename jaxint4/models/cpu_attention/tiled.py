"""The loop for many new tokens: an online softmax with one query in each vector lane."""

import math
from collections.abc import Callable

from jaxint4.models.cpu_attention.heads import Heads, larger, power_of_two
from jaxint4.ops.cpu.ir import F32, I32, Value, Variable
from jaxint4.ops.cpu.processor import Processor

SLOTS = 32  # in a block; the cache holds whole blocks
_UNSEEN = -1e30  # finite, so that a block with nothing visible gives no NaN


def width(host: Processor) -> int:
    """Queries in a tile."""
    return 2 * host.lanes


def attend(heads: Heads, task: Value, host: Processor) -> None:
    """A task is one tile of queries, of one head of one sequence."""
    fn, config, lanes = task.fn, heads.config, width(host)
    kind, pitch, dim = F32 * lanes, 4 * lanes, config.head_dim
    row, head = task // heads.tiles // config.heads, task // heads.tiles % config.heads
    offset = task % heads.tiles * lanes
    count, start = (heads.time - offset).min(lanes), row * heads.time + offset
    queries, mixed, scores = (fn.allocate(kind, rows) for rows in (dim, dim, SLOTS))
    block, one = fn.allocate(F32, SLOTS * dim), fn.allocate(F32, max(dim, lanes))
    bounds = fn.allocate(I32, lanes), fn.allocate(I32, lanes)

    with fn.loop(lanes) as lane:
        token = start + lane.min(count - 1)  # spare lanes repeat the last query
        for home, slot in zip(bounds, heads.visible(heads.position(token)), strict=True):
            (home + lane * 4).store(slot.cast("trunc", I32))
        one.store(heads.query(token, head))
        with fn.loop(dim) as d:
            (queries + d * pitch + lane * 4).store((one + d * 4).load(F32))
    with fn.loop(dim) as d:
        (mixed + d * pitch).store(fn.const(kind, 0))
    firsts, stops = (home.load(I32 * lanes) for home in bounds)
    first, stop = (v.cast("zext", task.type) for v in (firsts.reduce("smin"), stops.reduce("smax")))
    keys, values = heads.cache(row, head)

    def widen_block(source: Value) -> None:
        with fn.loop(SLOTS) as i:
            for line in range(0, heads.stride, 64):
                (source + (i + SLOTS) * heads.stride + line).prefetch()
            (block + i * (4 * dim)).store(heads.load(source + i * heads.stride))

    def multiply(
        target: Value, rows: int, vectors: Value, depth: int, at: Callable, decay: Value | None
    ) -> None:
        """target[r] = decay * target[r] + the sum over i of block[at(r, i)] * vectors[i]."""
        step = math.gcd(rows, host.lanes // 2)
        with fn.loop(rows, step) as top:
            homes = [target + (top + r) * pitch for r in range(step)]
            sums = [Variable(h.load(kind) * decay if decay else fn.const(kind, 0)) for h in homes]
            with fn.loop(depth) as i:
                vector, corner = (vectors + i * pitch).load(kind), block + at(top, i) * 4
                for r, cell in enumerate(sums):
                    factor = (corner + at(r, 0) * 4).load(F32).splat(lanes)
                    cell.set(fn.fma(factor, vector, cell.get()))
            for home, cell in zip(homes, sums, strict=True):
                home.store(cell.get())

    peak, total = Variable(fn.const(kind, _UNSEEN)), Variable(fn.const(kind, 0))
    with fn.loop(stop, SLOTS, first // SLOTS * SLOTS) as base:
        widen_block(keys + base * heads.stride)
        multiply(scores, SLOTS, queries, dim, lambda slot, d: slot * dim + d, None)
        old_peak = peak.get()
        with fn.loop(SLOTS) as i:
            slot = (base + i).cast("trunc", I32).splat(lanes)
            seen = (slot >= firsts) & (slot < stops)
            score = seen.choose((scores + i * pitch).load(kind), -math.inf)
            (scores + i * pitch).store(score)
            peak.set(larger(score, peak.get()))
        decay = power_of_two(old_peak - peak.get())
        total.set(total.get() * decay)
        with fn.loop(SLOTS) as i:
            weights = power_of_two((scores + i * pitch).load(kind) - peak.get())
            (scores + i * pitch).store(weights)
            total.set(total.get() + weights)
        widen_block(values + base * heads.stride)
        multiply(mixed, dim, scores, SLOTS, lambda d, slot: slot * dim + d, decay)

    scores.store(total.get())
    with fn.loop(count) as lane:
        with fn.loop(dim) as d:
            (one + d * 4).store((mixed + d * pitch + lane * 4).load(F32))
        heads.write_result(start + lane, head, one.load(F32 * dim), (scores + lane * 4).load(F32))
