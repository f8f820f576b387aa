"""The loop for a few rows: codes are decoded in registers, and scales applied to a span's sums."""

import dataclasses
import itertools

from jaxint4.core.formats.packing import PANEL
from jaxint4.ops.cpu.ir import F32, I1, Cells, Value, Variable, add_up
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.matmul.cpu import activations
from jaxint4.ops.matmul.cpu.arithmetic import arithmetic_of
from jaxint4.ops.matmul.cpu.kernel import Kernel
from jaxint4.ops.matmul.cpu.loops import accumulators
from jaxint4.ops.matmul.cpu.packed import Panel


def compute(task: Value, job: Job, kernel: Kernel) -> None:
    """A task is one panel, for all rows."""
    fn, strip = task.fn, job.strip(task, kernel.packing.leaves)
    panel = Panel(strip.leaves, strip.number, job, kernel)
    totals = fn.allocate(F32, kernel.rows * PANEL)
    with fn.loop(job.blocks) as block:
        accumulators.clear(totals, kernel.rows * PANEL, kernel)
        with fn.loop(job.spans) as index:
            span = activations.locate(index, job, kernel)
            x = activations.address(block, index, job, kernel)
            panel.prefetch_later_group(span.group)
            for is_chosen, variant in _variants(x, kernel):
                with fn.when(is_chosen), fn.loop(PANEL, kernel.vectors * kernel.lanes) as column:
                    _add_span(totals, x, panel, span, column, variant)
        accumulators.write(totals, block * kernel.rows, kernel.rows, job, strip, kernel)


def _variants(x: Value, kernel: Kernel) -> list[tuple[Value, Kernel]]:
    """Each condition, with its kernel. A span too wide for fixed point was prepared as floats."""
    if kernel.arithmetic != "digits":
        return [(x.fn.const(I1, 1), kernel)]
    unit = activations.unit_of(x, kernel)
    return [(unit > 0, kernel), (unit.equals(0), dataclasses.replace(kernel, arithmetic="floats"))]


def _add_span(
    totals: Value, x: Value, panel: Panel, span: activations.Span, column: Value, kernel: Kernel
) -> None:
    fn, math = x.fn, arithmetic_of(x.fn, kernel)
    rows = [x + row * kernel.span_bytes for row in range(kernel.rows)]
    columns = [column + v * kernel.lanes for v in range(kernel.vectors)]
    zeros = [panel.zeros(span.group, c) for c in columns]
    places = range(math.places)
    # Two chains of sums hide the latency of an FMA, if they fit in half the registers.
    chains = 2 if math.places == 1 and 2 * len(rows) * len(columns) <= kernel.lanes else 1
    shape = len(rows), len(columns), math.places, chains
    sums: Cells = {
        (r, v, place, chain): Variable(math.start(zeros[v], rows[r], place))
        for r, v, place, chain in itertools.product(*map(range, shape))
    }
    with math.octets(sums) as (i, cells):
        octet = span.first_octet + i
        panel.prefetch_later_words(octet, column, kernel.lanes * len(columns))
        words = [panel.words(octet, c) for c in columns]
        for step in range(math.steps):
            decoded = [math.decode(panel, w, step, z) for w, z in zip(words, zeros, strict=True)]
            for r, place in itertools.product(range(len(rows)), places):
                value = math.broadcast(rows[r] + i * kernel.octet_bytes, step, place)
                for v, weights in enumerate(decoded):
                    cell = cells[r, v, place, step % chains]
                    cell.set(math.add_product(cell.get(), weights, value))
            fn.fence()
    for v, first in enumerate(columns):
        scales = panel.scales(span.group, first)
        for r, row_x in enumerate(rows):
            parts = [add_up(sums[r, v, p, c].get() for c in range(chains)) for p in places]
            total = totals + (first + r * PANEL) * 4
            total.store(fn.fma(math.finish(parts, row_x), scales, total.load(scales.type)))
