"""The loop for rounded activations: byte dot products, with one scaling for each span.

A span of 64 columns is decoded to unsigned bytes in the nearest cache, and every row of a block is
multiplied by it. Sums are exact up to the scaling. `runs` says what a span is.
"""

import itertools
from typing import NamedTuple

from jaxint4.core.packing import PANEL
from jaxint4.ops.activations import byte_levels
from jaxint4.ops.cpu import activations, integers, runs, tiles
from jaxint4.ops.cpu.ir import F32, I8, I16, I32, Value, Variable
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.cpu.kernel import OCTET, Kernel
from jaxint4.ops.cpu.packed import WORD_ROW, Panel

MAX_BLOCK_ROWS = 132  # their totals stay in the nearest cache
_SHORT_OCTETS = 4  # whose products of nibbles and codes still fit 16 bits

Sums = dict[tuple[int, int], Variable]  # by row, and by byte offset in a row of the panel


class Decoded(NamedTuple):
    """One span of a panel, on the stack."""

    weights: Value  # uint8[octet, half, plane, column, 4]
    scales: Value  # float32[column]
    zeros: Value  # int32[column]
    octets: Value


def compute(task: Value, job: Job, kernel: Kernel) -> None:
    """A task is one panel, for one block of rows."""
    fn, block = task.fn, task // job.strips
    strip = job.strip(task % job.strips, kernel.packing.leaves)
    panel = Panel(strip.leaves, strip.number, job, kernel)
    totals = fn.allocate(F32, MAX_BLOCK_ROWS * PANEL)
    rows = (job.rows - block * job.block_rows).min(job.block_rows)
    tiles.clear(totals, job.block_rows * PANEL, kernel)
    with fn.loop(job.spans) as index:
        span = runs.locate(index, job, kernel)
        with fn.when(span.start < span.stop):
            decoded = _decode(panel, span, kernel)
            x = activations.address(block, index, job, kernel)
            with (
                fn.loop(rows, kernel.rows) as row,
                fn.loop(PANEL, kernel.vectors * kernel.lanes) as column,
            ):
                tile = totals + (row * PANEL + column) * 4
                _add_span(tile, x + row * kernel.span_bytes, decoded, column * 4, kernel)
    tiles.write(totals, block * job.block_rows, job.block_rows, job, strip, kernel)


def _planes(kernel: Kernel) -> int:
    """Without a byte dot product, a whole byte is multiplied one nibble at a time."""
    is_nibble = kernel.packing.bits == 4 and not kernel.packing.levels
    return 1 if is_nibble or kernel.processor.has_byte_dot else 2


def _decode(panel: Panel, span: activations.Span, kernel: Kernel) -> Decoded:
    fn, packing, planes = span.start.fn, kernel.packing, _planes(kernel)
    table, unit = byte_levels(packing.levels) if packing.levels else ([], 1.0)
    offset, columns = runs.weight_offset(kernel), range(0, PANEL, kernel.lanes)
    decoded = Decoded(
        fn.allocate(I8, kernel.span_octets * 2 * planes * WORD_ROW),
        fn.allocate(F32, PANEL),
        fn.allocate(I32, PANEL),
        (span.stop + (OCTET - 1)) // OCTET - span.first_octet,
    )
    panel.prefetch_later_group(span.group)
    zeros = {c: panel.zeros(span.group, fn.const(span.group.type, c)) for c in columns}
    for c in columns:
        (decoded.scales + 4 * c).store(
            panel.scales(span.group, fn.const(span.group.type, c)) * unit
        )
        (decoded.zeros + 4 * c).store(zeros[c])
    with fn.loop(decoded.octets) as i:
        octet, target = span.first_octet + i, decoded.weights + i * (2 * planes * WORD_ROW)
        panel.prefetch_later_words(octet, i * 0, PANEL)
        for c in columns:
            halves = panel.words(octet, fn.const(i.type, c))
            if packing.bits == 4:
                halves = integers.nibbles(halves[0])
            if table:
                halves = [integers.look_up([n + 128 for n in table], half) for half in halves]
            elif packing.has_zeros and offset:
                rise = (fn.const(zeros[c].type, offset) - zeros[c]) * 0x01010101
                halves = [half + rise for half in halves]
            if planes == 2:
                halves = [plane for half in halves for plane in integers.nibbles(half)]
            for number, vector in enumerate(halves):
                (target + (number * WORD_ROW + 4 * c)).store(vector)
    return decoded


def _add_span(tile: Value, x: Value, decoded: Decoded, first: Value, kernel: Kernel) -> None:
    fn, lanes = x.fn, kernel.lanes
    offsets = [4 * v * lanes for v in range(kernel.vectors)]
    records = [x + r * kernel.span_bytes for r in range(kernel.rows)]
    sums: Sums = {}
    for (r, record), o in itertools.product(enumerate(records), offsets):
        start = (record + runs.SUM).load(I32).splat(lanes)
        if runs.weight_offset(kernel) is None:
            start = integers.short_pairs((decoded.zeros + first + o).load(I32 * lanes), start)
        sums[r, o] = Variable(start)
    weights = decoded.weights + first
    if kernel.processor.has_byte_dot:
        _add_octets(sums, records, weights, first * 0, decoded.octets, kernel)
    else:
        with fn.loop(_planes(kernel)) as plane, fn.loop(decoded.octets, _SHORT_OCTETS) as i:
            shorts = {at: Variable(fn.const(I16 * (2 * lanes), 0)) for at in sums}
            stop = decoded.octets.min(i + _SHORT_OCTETS)
            _add_octets(shorts, records, weights + plane * WORD_ROW, i, stop, kernel)
            worth = (plane * 15 + 1).cast("trunc", I16).splat(2 * lanes)
            for at, cell in sums.items():
                cell.set(cell.get() + integers.short_pairs(shorts[at].get(), worth))
    scales = {o: (decoded.scales + first + o).load(F32 * lanes) for o in offsets}
    for r, record in enumerate(records):
        step = (record + runs.STEP).load(F32).splat(lanes)
        for o in offsets:
            home, whole = tile + (r * 4 * PANEL + o), sums[r, o].get().cast("sitofp", F32)
            home.store(fn.fma(whole, scales[o] * step, home.load(F32 * lanes)))


def _add_octets(
    sums: Sums, records: list[Value], weights: Value, start: Value, stop: Value, kernel: Kernel
) -> None:
    fn, half_bytes = weights.fn, _planes(kernel) * WORD_ROW
    offsets = sorted({o for _, o in sums})
    with fn.loop(stop, start=start) as i:
        if kernel.rows > 2:
            (records[0] + i * 64 + 2048).prefetch()
        for half in (0, 1):
            source = weights + (i * 2 + half) * half_bytes
            loaded = {o: (source + o).load(I32 * kernel.lanes) for o in offsets}
            for r, record in enumerate(records):
                codes = (record + i * OCTET + (runs.CODES + 4 * half)).load(I32).splat(kernel.lanes)
                for o in offsets:
                    total = sums[r, o].get()
                    if kernel.processor.has_byte_dot:
                        sums[r, o].set(integers.add_quads(total, loaded[o], codes))
                    else:
                        sums[r, o].set(total + integers.byte_pairs(loaded[o], codes))
            fn.fence()
