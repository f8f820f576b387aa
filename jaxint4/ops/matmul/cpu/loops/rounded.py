"""The loop for rounded activations: byte dot products, with one scaling for each span.

A span of 64 columns is decoded to unsigned bytes, and every row of a block is multiplied by it.
Sums are exact up to the scaling. `round_inputs` says what a span is.
"""

import itertools

from jaxint4.core.formats.packing import PANEL
from jaxint4.ops.cpu import integers
from jaxint4.ops.cpu.ir import F32, I8, I32, Cells, Value, Variable
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.matmul.activations import byte_levels
from jaxint4.ops.matmul.cpu import activations, round_inputs
from jaxint4.ops.matmul.cpu.kernel import OCTET, Kernel
from jaxint4.ops.matmul.cpu.loops import accumulators
from jaxint4.ops.matmul.cpu.packed import WORD_ROW, Panel

MAX_BLOCK_ROWS = 132  # their totals stay in the nearest cache


def compute(task: Value, job: Job, kernel: Kernel) -> None:
    """A task is one panel, for one block of rows."""
    fn, block = task.fn, task // job.strips
    strip = job.strip(task % job.strips, kernel.packing.leaves)
    panel = Panel(strip.leaves, strip.number, job, kernel)
    totals = fn.allocate(F32, MAX_BLOCK_ROWS * PANEL)
    rows = (job.rows - block * job.block_rows).min(job.block_rows)
    accumulators.clear(totals, job.block_rows * PANEL, kernel)
    with fn.loop(job.spans) as index:
        span = round_inputs.locate(index, job, kernel)
        with fn.when(span.start < span.stop):
            weights = _Weights(panel, span, kernel)
            x = activations.address(block, index, job, kernel)
            with (
                fn.loop(rows, kernel.rows) as row,
                fn.loop(PANEL, kernel.vectors * kernel.lanes) as column,
            ):
                tile = totals + (row * PANEL + column) * 4
                _add_span(tile, x + row * kernel.span_bytes, weights, column, kernel)
    accumulators.write(totals, block * job.block_rows, job.block_rows, job, strip, kernel)


class _Weights:
    """One span of a panel. Where decoding would hold up the products, it is done once, up front."""

    def __init__(self, panel: Panel, span: activations.Span, kernel: Kernel) -> None:
        fn, packing = span.start.fn, kernel.packing
        self._panel, self._first, self._kernel = panel, span.first_octet, kernel
        self._table, unit = byte_levels(packing.levels) if packing.levels else ([], 1.0)
        self.octets = (span.stop + (OCTET - 1)) // OCTET - span.first_octet
        # Without a byte dot product, a whole byte is multiplied one nibble at a time.
        is_nibble = packing.bits == 4 and not packing.levels
        self.planes = 1 if is_nibble or kernel.processor.has_byte_dot else 2
        self._scales, self._zeros = fn.allocate(F32, PANEL), fn.allocate(I32, PANEL)
        columns = [span.start * 0 + c for c in range(0, PANEL, kernel.lanes)]
        panel.prefetch_later_group(span.group)
        for column in columns:
            (self._scales + column * 4).store(panel.scales(span.group, column) * unit)
            (self._zeros + column * 4).store(panel.zeros(span.group, column))
        self._buffer = None
        if not kernel.processor.has_byte_dot and kernel.rows > 2:
            self._buffer = fn.allocate(I8, kernel.span_octets * 2 * self.planes * WORD_ROW)
            with fn.loop(self.octets) as i:
                for column, plane in itertools.product(columns, range(self.planes)):
                    for half, vector in enumerate(self._decode(i, plane, column)):
                        self._address(i, plane, half, column).store(vector)

    def scales(self, column: Value) -> Value:
        return (self._scales + column * 4).load(F32 * self._kernel.lanes)

    def zeros(self, column: Value) -> Value:
        return (self._zeros + column * 4).load(I32 * self._kernel.lanes)

    def halves(self, i: Value, plane: int, column: Value) -> list[Value]:
        """The bytes of the span's octet i, four inputs in each lane of each half."""
        if self._buffer is None:
            return self._decode(i, plane, column)
        kind = I32 * self._kernel.lanes
        return [self._address(i, plane, half, column).load(kind) for half in (0, 1)]

    def _decode(self, i: Value, plane: int, column: Value) -> list[Value]:
        self._panel.prefetch_later_words(self._first + i, column, self._kernel.lanes)
        halves = self._panel.words(self._first + i, column)
        if self._kernel.packing.bits == 4:
            halves = integers.nibbles(halves[0])
        if self._table:
            table = [level + round_inputs.TABLE_OFFSET for level in self._table]
            if self.planes == 2:
                table = [byte >> 4 * plane & 15 for byte in table]
            return [integers.look_up(table, half) for half in halves]
        if self.planes == 2:
            return [integers.nibbles(half)[plane] for half in halves]
        return halves

    def _address(self, i: Value, plane: int, half: int, column: Value) -> Value:
        assert self._buffer is not None
        return self._buffer + ((i * self.planes + plane) * 2 + half) * WORD_ROW + column * 4


def _add_span(tile: Value, x: Value, weights: _Weights, first: Value, kernel: Kernel) -> None:
    fn, lanes = x.fn, kernel.lanes
    columns = {c: first + c for c in range(0, kernel.vectors * lanes, lanes)}
    records = [x + r * kernel.span_bytes for r in range(kernel.rows)]
    sums: Cells = {}
    for (r, record), c in itertools.product(enumerate(records), columns):
        start = (record + round_inputs.SUM).load(I32).splat(lanes)
        if kernel.packing.has_zeros:
            start = integers.short_pairs(weights.zeros(columns[c]), start)
        sums[r, c] = Variable(start)

    for plane in range(weights.planes):
        with integers.summing(sums, weights.octets, kernel.processor, 16**plane) as (i, cells):
            halves = {c: weights.halves(i, plane, column) for c, column in columns.items()}
            for half, (r, record) in itertools.product((0, 1), enumerate(records)):
                codes = (
                    (record + i * OCTET + (round_inputs.CODES + 4 * half)).load(I32).splat(lanes)
                )
                for c in columns:
                    cell = cells[r, c]
                    cell.set(integers.add_products(cell.get(), halves[c][half], codes))
    scales = {c: weights.scales(column) for c, column in columns.items()}
    for r, record in enumerate(records):
        step = (record + round_inputs.STEP).load(F32).splat(lanes)
        for c in columns:
            address, whole = tile + (r * PANEL + c) * 4, sums[r, c].get().cast("sitofp", F32)
            address.store(fn.fma(whole, scales[c] * step, address.load(F32 * lanes)))
