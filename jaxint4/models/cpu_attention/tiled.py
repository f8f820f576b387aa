"""The loop for many new tokens: an online softmax with one query in each vector lane."""

import math

from jaxint4.models.config import Attention
from jaxint4.models.cpu_attention import arithmetic
from jaxint4.models.cpu_attention.arithmetic import SLOTS, Softmax
from jaxint4.models.cpu_attention.heads import Heads, Store, Types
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
        heads.write_cache(token, kv_head, token * 0, heads.slots)
    _attend(Heads(compute.arguments[0], config, types), compute.arguments[1], host)


def _attend(heads: Heads, task: Value, host: Processor) -> None:
    """A task is one tile of queries, of one head of one sequence."""
    fn, config, lanes, tiles = task.fn, heads.config, width(host), heads.job.spans
    kind, pitch, dim = F32 * lanes, 4 * lanes, config.head_dim
    row, head = task // tiles // config.heads, task // tiles % config.heads
    offset = task % tiles * lanes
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
    first, latest_first, earliest_stop, stop = (
        slots.reduce(end).cast("zext", task.type)
        for slots in (firsts, stops)
        for end in ("smin", "smax")
    )
    keys, values = heads.cache(row, head // heads.group)

    def decode_block(store: Store, base: Value) -> None:
        with fn.loop(SLOTS) as i:
            store.prefetch(store.address(base + i + SLOTS))
            (block + i * (4 * dim)).store(store.decode(base + i))

    softmax = Softmax(fn.const(kind, 0))
    with fn.loop(stop, SLOTS, first // SLOTS * SLOTS) as base:
        decode_block(keys, base)
        shape = SLOTS, dim, lanes
        arithmetic.multiply(scores, shape, (block, 4 * dim, 4), (queries, pitch), None, host.lanes)
        # Most blocks are wholly in sight of every query.
        with fn.when((base < latest_first) | (base + SLOTS > earliest_stop)), fn.loop(SLOTS) as i:
            slot, home = (base + i).cast("trunc", I32).splat(lanes), scores + i * pitch
            home.store(((slot >= firsts) & (slot < stops)).choose(home.load(kind), -math.inf))
        decay = softmax.add(scores)
        decode_block(values, base)
        shape = dim, SLOTS, lanes
        arithmetic.multiply(mixed, shape, (block, 4, 4 * dim), (scores, pitch), decay, host.lanes)

    scores.store(softmax.total.get())
    with fn.loop(count) as lane:
        with fn.loop(dim) as d:
            (one + d * 4).store((mixed + d * pitch + lane * 4).load(F32))
        heads.write_result(start + lane, head, one.load(F32 * dim), (scores + lane * 4).load(F32))
