"""The loops for a few rows times a dense weight, which they read once and in order."""

import itertools

from jaxint4.core.formats.packing import PANEL
from jaxint4.ops.cpu import floats
from jaxint4.ops.cpu.ir import F32, Value, Variable, add_up
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.matmul.cpu import activations
from jaxint4.ops.matmul.cpu.kernel import Kernel
from jaxint4.ops.matmul.cpu.loops import accumulators

MAX_TOTALS = 1 << 15  # of one task; they take 128 KiB of stack
_PREFETCH_BYTES = 10240
_ROW_PREFETCH_BYTES = 2048  # in each of several rows read side by side


def dots(task: Value, job: Job, kernel: Kernel) -> None:
    """For a weight [columns, depth]: each total is the dot product of two rows."""
    fn, strip = task.fn, job.strip(task, 1)
    stride = job.depth * floats.STORAGE[str(kernel.weight)].size
    totals = fn.allocate(F32, kernel.rows * PANEL)
    with fn.loop(job.blocks, kernel.rows) as first_row:
        xs = [activations.address(first_row + r, task * 0, job, kernel) for r in range(kernel.rows)]
        with fn.loop(strip.columns, kernel.vectors) as column:
            channels = [
                strip.leaves[0] + (strip.column + column + v).min(job.columns - 1) * stride
                for v in range(kernel.vectors)
            ]
            for (r, v), total in _dot_products(xs, channels, job.depth, kernel).items():
                (totals + (job.strip_columns * r + column + v) * 4).store(total)
        accumulators.write(totals, first_row, kernel.rows, job, strip, kernel)


def _dot_products(
    xs: list[Value], channels: list[Value], depth: Value, kernel: Kernel
) -> dict[tuple[int, int], Value]:
    fn, lanes, keep = depth.fn, kernel.lanes, kernel.processor.prefetches_to_outer_caches
    kind = floats.STORAGE[str(kernel.weight)] * lanes
    chains = 4 // len(channels)  # a lone channel needs several sums to keep up with memory
    sums = {
        at: [Variable(fn.const(F32 * lanes, 0)) for _ in range(chains)]
        for at in itertools.product(range(len(xs)), range(len(channels)))
    }

    def add(k: Value, chain: int, stored: list[Value]) -> None:
        weights = [floats.widen(vector) for vector in stored]
        values = [(x + k * 4).load(F32 * lanes) for x in xs]
        for (r, v), cells in sums.items():
            cells[chain].set(fn.fma(weights[v], values[r], cells[chain].get()))

    ahead = channels[0] + (depth * (kind.size * (len(channels) - 1)) + _PREFETCH_BYTES)
    whole = depth - depth % (chains * lanes)
    with fn.loop(whole, chains * lanes) as k:
        for line in range(0, 4 * lanes * kind.size, 64):
            (ahead + k * (len(channels) * kind.size) + line).prefetch(keep)
        for chain in range(chains):
            at = k + chain * lanes
            add(at, chain, [(channel + at * kind.size).load(kind) for channel in channels])
    with fn.loop(depth, lanes, whole) as k:
        (ahead + k * (len(channels) * kind.size)).prefetch(keep)
        add(k, 0, [floats.load_some(c + k * kind.size, kind, depth - k) for c in channels])
    return {at: add_up(cell.get() for cell in cells).reduce("fadd") for at, cells in sums.items()}


def sums(task: Value, job: Job, kernel: Kernel) -> None:
    """For a weight [depth, columns]: its rows, `kernel.vectors` at a time, add to the totals."""
    fn, strip, lanes = task.fn, job.strip(task, 1), kernel.lanes
    kind = floats.STORAGE[str(kernel.weight)] * lanes
    stride, whole = job.columns * kind.size, strip.columns // lanes * lanes
    reach = (whole * kind.size).min(_ROW_PREFETCH_BYTES)
    corner = strip.leaves[0] + strip.column * kind.size
    totals = fn.allocate(F32, MAX_TOTALS)
    accumulators.clear(totals, job.strip_columns * kernel.rows, kernel)
    xs = [activations.address(task * 0 + r, task * 0, job, kernel) for r in range(kernel.rows)]
    with fn.loop(job.depth, kernel.vectors) as k:
        # Past the last row x is zero, so any row will do.
        rows = [corner + (k + i).min(job.depth - 1) * stride for i in range(kernel.vectors)]
        values = [[(x + (k + i) * 4).load(F32).splat(lanes) for i in range(len(rows))] for x in xs]

        def add(column: Value, stored: list[Value]) -> None:
            weights = [floats.widen(vector) for vector in stored]
            for r, row_values in enumerate(values):
                address = totals + (job.strip_columns * r + column) * 4
                total = address.load(F32 * lanes)
                for weight, value in zip(weights, row_values, strict=True):
                    total = fn.fma(weight, value, total)
                address.store(total)

        with fn.loop(whole, lanes) as column:
            sources = [row + column * kind.size for row in rows]
            # Near a row's end, fetch the start of the one that follows it in the next pass.
            is_near_end = (whole - column) * kind.size < _ROW_PREFETCH_BYTES
            ahead = is_near_end.choose(stride * len(rows) - whole * kind.size, 0) + reach
            for source in sources:
                (source + ahead).prefetch()
            add(column, [source.load(kind) for source in sources])
        with fn.when(whole < strip.columns):
            rest = strip.columns - whole
            add(whole, [floats.load_some(row + whole * kind.size, kind, rest) for row in rows])
    accumulators.write(totals, task * 0, kernel.rows, job, strip, kernel)
