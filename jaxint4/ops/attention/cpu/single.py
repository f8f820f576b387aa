"""The loops for one new token.

The cache is cut into pieces of a fixed length, so that any number of threads give the same result.
Each piece is read once for all the query heads that share it, and the pieces' sums are then merged.
"""

import math

from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.cpu.arithmetic import larger, power_of_two
from jaxint4.ops.attention.cpu.heads import Heads, Store, Types
from jaxint4.ops.cpu.ir import F32, I32, Function, Value, Variable
from jaxint4.ops.cpu.processor import Processor

PIECE = 256
_LANES = 16  # slots whose scores are made together
_PREFETCH_BYTES = 4096


def sums_per_piece(config: Attention) -> int:
    """For each query head: the mixed values, the largest score and the total weight."""
    return config.heads // config.kv_heads * (config.head_dim + 2)


def emit(
    prepare: Function, compute: Function, host: Processor, config: Attention, types: Types
) -> None:
    _read_piece(Heads(prepare.arguments[0], config, types), prepare.arguments[1], host)
    _merge(Heads(compute.arguments[0], config, types), compute.arguments[1])


def _read_piece(heads: Heads, task: Value, host: Processor) -> None:
    """A task is one piece, of one head of the cache, of one sequence."""
    fn, config, pieces = task.fn, heads.config, heads.job.spans
    row, kv_head = task // pieces // config.kv_heads, task // pieces % config.kv_heads
    first, last_stop = heads.visible(heads.position(row))
    start = (first // PIECE + task % pieces) * PIECE
    first, stop = first.max(start), last_stop.min(start + PIECE)
    with fn.when(first < stop):
        keys, values = heads.cache(row, kv_head)
        ahead = -(-_PREFETCH_BYTES // keys.stride)
        with fn.loop((first + ahead).min(stop), start=first) as slot:
            keys.prefetch(keys.address(slot))
        heads.write_cache(row, kv_head, start, start + PIECE)
        queries = fn.allocate(F32 * config.head_dim, heads.group)
        with fn.loop(heads.group) as h:
            (queries + h * (4 * config.head_dim)).store(heads.query(row, kv_head * heads.group + h))

        piece = _Piece(heads, host, start, first, stop, ahead)
        piece.score(queries, keys, then=values.address(first))
        sums = heads.job.scratch + task * (4 * sums_per_piece(config))
        with fn.loop(heads.group) as h:
            peak, total = piece.exponentiate(h, values)
            end = sums + h * (4 * (config.head_dim + 2)) + 4 * config.head_dim
            end.store(peak)
            (end + 4).store(total)
        # After the last piece there is nothing to fetch, so the values are fetched again.
        piece.mix(
            sums, values, (stop < last_stop).choose(keys.address(stop), values.address(first))
        )


def _merge(heads: Heads, task: Value) -> None:
    """A task is one query head of one sequence."""
    fn, config, dim = task.fn, heads.config, heads.config.head_dim
    row, head = task // config.heads, task % config.heads
    first, stop = heads.visible(heads.position(row))
    pitch, pieces = 4 * sums_per_piece(config), (stop + (PIECE - 1)) // PIECE - first // PIECE
    sums = heads.job.scratch + task // heads.group * heads.job.spans * pitch
    sums += task % heads.group * (4 * (dim + 2))

    peak = Variable(fn.const(F32 * 1, -math.inf))
    with fn.loop(pieces) as piece:
        peak.set(larger((sums + piece * pitch + 4 * dim).load(F32 * 1), peak.get()))
    mixed, total = Variable(fn.const(F32 * dim, 0)), Variable(fn.const(F32 * 1, 0))
    with fn.loop(pieces) as piece:
        own = sums + piece * pitch
        weight = power_of_two((own + 4 * dim).load(F32 * 1) - peak.get())
        mixed.set(fn.fma(weight.shuffle([0] * dim), own.load(F32 * dim), mixed.get()))
        total.set(fn.fma(weight, (own + 4 * (dim + 1)).load(F32 * 1), total.get()))
    heads.write_result(row, head, mixed.get(), total.get().reduce("fadd"))


class _Piece:
    """The slots from `first` to `stop`, and their scores [query head, slot]."""

    def __init__(
        self, heads: Heads, host: Processor, start: Value, first: Value, stop: Value, ahead: int
    ) -> None:
        self._fn, self._group, self._dim = start.fn, heads.group, heads.config.head_dim
        self._first, self._stop, self._ahead, self._lanes = first, stop, ahead, host.lanes
        self._runs = stop, _LANES, first // _LANES * _LANES
        self._width = math.gcd(self._dim, host.lanes)
        self._scores = self._fn.allocate(F32, self._group * PIECE) + start * -4

    def score(self, queries: Value, keys: Store, then: Value) -> None:
        fn, dim, width = self._fn, self._dim, self._width
        partial, pitch = fn.allocate(F32, self._group * _LANES * width), 4 * _LANES * width
        parts = [range(at, at + width) for at in range(0, dim, width)]
        own = [(queries + h * (4 * dim)).load(F32 * dim) for h in range(self._group)]
        with fn.loop(*self._runs) as base:
            with fn.loop(_LANES) as i:
                self._fetch_ahead(keys, base + i, then)
                key = [keys.read(base + i, part[0], width) for part in parts]
                for h, query in enumerate(own):
                    total = key[0] * query.shuffle(parts[0])
                    for some, part in zip(key[1:], parts[1:], strict=True):
                        total = fn.fma(some, query.shuffle(part), total)
                    (partial + i * (4 * width) + h * pitch).store(total)
            slots = base.cast("trunc", I32).splat(_LANES) + fn.vector(I32, range(_LANES))
            first, stop = (at.cast("trunc", I32).splat(_LANES) for at in (self._first, self._stop))
            with fn.loop(self._group) as head:
                scores = _sums_of_runs(partial + head * pitch, width)
                if keys.scales:
                    scores *= keys.scale(base, _LANES)
                if keys.centres:
                    query = (queries + head * (4 * dim)).load(F32 * dim)
                    scores += (query * keys.centre(base)).reduce("fadd").splat(_LANES)
                seen = (slots >= first) & (slots < stop)
                self._score_at(head, base).store(seen.choose(scores, -math.inf))

    def exponentiate(self, head: Value, values: Store) -> tuple[Value, Value]:
        """Turns scores into weights for the stored values. Returns the peak and the total."""
        fn, kind = self._fn, F32 * _LANES
        peaks, sums = Variable(fn.const(kind, -math.inf)), Variable(fn.const(kind, 0))
        with fn.loop(*self._runs) as base:
            peaks.set(larger(self._score_at(head, base).load(kind), peaks.get()))
        peak = peaks.get().reduce("fmax")
        with fn.loop(*self._runs) as base:
            weights = power_of_two(self._score_at(head, base).load(kind) - peak.splat(_LANES))
            sums.set(sums.get() + weights)
            scaled = weights * values.scale(base, _LANES) if values.scales else weights
            self._score_at(head, base).store(scaled)
        return peak, sums.get().reduce("fadd")

    def mix(self, sums: Value, values: Store, then: Value) -> None:
        fn, dim = self._fn, self._dim
        room = 3 * self._lanes**2 // 2 // self._group  # channels whose sums fit the registers
        sizes = range(self._width, dim + 1, self._width)
        count = max((n for n in sizes if dim % n == 0 and n <= room), default=self._width)
        with fn.loop(dim, count) as channel:
            mixed = [Variable(fn.const(F32 * count, 0)) for _ in range(self._group)]
            with fn.loop(self._stop, start=self._first) as slot:
                self._fetch_ahead(values, slot, then)
                value = values.read(slot, channel, count)
                for h, cell in enumerate(mixed):
                    weight = self._score_at(h, slot).load(F32).splat(count)
                    cell.set(fn.fma(weight, value, cell.get()))
            for h, cell in enumerate(mixed):
                (sums + channel * 4 + h * (4 * (dim + 2))).store(cell.get())

    def _score_at(self, head: Value | int, slot: Value) -> Value:
        return self._scores + slot * 4 + head * (4 * PIECE)

    def _fetch_ahead(self, store: Store, slot: Value, then: Value) -> None:
        """Past the piece's end, it fetches what is read next, which starts at `then`."""
        slot += self._ahead
        beyond = then + (slot - self._stop) * store.stride
        store.prefetch((slot < self._stop).choose(store.address(slot), beyond))


def _sums_of_runs(numbers: Value, run: int) -> Value:
    """Adds up each of 16 runs, with far fewer shuffles than 16 reductions take."""
    vectors = [(numbers + i * (4 * _LANES)).load(F32 * _LANES) for i in range(run)]
    evens, odds = range(0, 2 * _LANES, 2), range(1, 2 * _LANES, 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    return vectors[0]
