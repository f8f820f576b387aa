"""The loop for many new tokens: an online softmax with one query in each vector lane."""

import functools
import math
from collections.abc import Sequence

from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.cpu import arithmetic
from jaxint4.ops.attention.cpu.arithmetic import SLOTS, Softmax
from jaxint4.ops.attention.cpu.heads import Heads, Store, Types
from jaxint4.ops.cpu import floats
from jaxint4.ops.cpu.ir import F32, I32, Function, Value
from jaxint4.ops.cpu.processor import Processor


def width(host: Processor) -> int:
    """Queries in a tile."""
    return 2 * host.lanes


def emit(
    prepare: Function, compute: Function, host: Processor, config: Attention, types: Types
) -> None:
    heads, token = Heads(prepare.arguments[0], config, types), prepare.arguments[1]
    with prepare.loop(config.kv_heads) as kv_head:
        heads.write_cache(token, kv_head, token * 0, heads.end)
    _attend(Heads(compute.arguments[0], config, types), compute.arguments[1], host)


def _attend(heads: Heads, task: Value, host: Processor) -> None:
    """A task is one tile of queries, of one head of one sequence."""
    fn, config, lanes, tiles = task.fn, heads.config, width(host), heads.job.spans
    kind, pitch, dim = F32 * lanes, 4 * lanes, config.head_dim
    row, head = task // tiles // config.heads, task // tiles % config.heads
    offset = task % tiles * lanes
    count, start = (heads.time - offset).min(lanes), row * heads.time + offset
    # bfloat16 products are twice as fast, but keys with centres need more precision.
    paired = host.has_bfloat16_dot and heads.types.activations == "bfloat16"
    paired &= not heads.types.has_centres
    multiply = functools.partial(arithmetic.multiply, lanes=host.lanes, paired=paired)
    queries, mixed, scores = (fn.allocate(kind, rows) for rows in (dim, dim, SLOTS))
    block, one = fn.allocate(F32, SLOTS * dim), fn.allocate(F32, max(dim, lanes))
    bounds = fn.allocate(I32, lanes), fn.allocate(I32, lanes)

    with fn.loop(lanes) as lane:
        token = start + lane.min(count - 1)  # spare lanes repeat the last query
        for home, slot in zip(bounds, heads.visible(heads.position(token)), strict=True):
            (home + lane * 4).store(slot.cast("trunc", I32))
        query = heads.query(token, head)
        one.store(floats.narrow(query, "bfloat16") if paired else query)
        with fn.loop(dim >> paired) as d:
            (queries + d * pitch + lane * 4).store((one + d * 4).load(F32))
    with fn.loop(dim) as d:
        (mixed + d * pitch).store(fn.const(kind, 0))
    firsts, stops = (home.load(I32 * lanes) for home in bounds)
    first, latest_first, earliest_stop, stop = (
        slots.reduce(end).cast("zext", task.type)
        for slots in (firsts, stops)
        for end in ("smin", "smax")
    )
    keys, values = heads.cache(row, head // heads.group)

    def decode_block(store: Store, base: Value, order: Sequence[int]) -> None:
        """`order` arranges the channels of two slots, if they are paired."""
        with fn.loop(SLOTS, 1 + paired) as i:
            for next_block in range(SLOTS, SLOTS + 1 + paired):
                store.prefetch(store.address(base + i + next_block))
            if paired:
                two = store.bfloat16(base + i).shuffle(order, store.bfloat16(base + i + 1))
                (block + i * (2 * dim)).store(two)
            else:
                (block + i * (4 * dim)).store(store.decode(base + i))

    softmax = Softmax(fn.const(kind, 0))
    with fn.loop(stop, SLOTS, first // SLOTS * SLOTS) as base:
        decode_block(keys, base, range(2 * dim))
        depth = dim >> paired
        multiply(scores, (SLOTS, depth, lanes), (block, 4 * depth, 4), (queries, pitch), None)
        # Most blocks are fully visible to every query, and need no mask.
        with fn.when((base < latest_first) | (base + SLOTS > earliest_stop)), fn.loop(SLOTS) as i:
            slot, home = (base + i).cast("trunc", I32).splat(lanes), scores + i * pitch
            home.store(((slot >= firsts) & (slot < stops)).choose(home.load(kind), -math.inf))
        decay = softmax.add(scores)
        if paired:
            with fn.loop(SLOTS // 2) as i:
                low, high = ((scores + (i * 2 + j) * pitch).load(kind) for j in range(2))
                (scores + i * pitch).store(arithmetic.pair(low, high))
        decode_block(values, base, [d + second for d in range(dim) for second in (0, dim)])
        multiply(mixed, (dim, SLOTS >> paired, lanes), (block, 4, 4 * dim), (scores, pitch), decay)

    scores.store(softmax.total.get())
    with fn.loop(count) as lane:
        with fn.loop(dim) as d:
            (one + d * 4).store((mixed + d * pitch + lane * 4).load(F32))
        heads.write_result(start + lane, head, one.load(F32 * dim), (scores + lane * 4).load(F32))
