"""The loops for a few rows times a dense weight, which they read once and in order."""

from jaxint4.ops.cpu import activations, floats, tiles
from jaxint4.ops.cpu.ir import F32, Value, Variable
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.cpu.kernel import Kernel

MAX_STRIP_COLUMNS = 2048
_PREFETCH_BYTES = 10240


def dots(task: Value, job: Job, kernel: Kernel) -> None:
    """For a weight [columns, depth]: each total is the dot product of two rows."""
    fn, strip, lanes = task.fn, job.strip(task, 1), kernel.lanes
    kind = floats.STORAGE[str(kernel.weight)] * lanes
    stride, whole = job.depth * kind.size, job.depth // lanes * lanes
    ahead = (stride * kernel.vectors).max(_PREFETCH_BYTES)
    totals = fn.allocate(F32, kernel.rows * MAX_STRIP_COLUMNS)
    with fn.loop(job.blocks, kernel.rows) as first_row:
        xs = [activations.address(first_row + r, task * 0, job, kernel) for r in range(kernel.rows)]
        with fn.loop(strip.columns, kernel.vectors) as column:
            channels = [
                strip.leaves[0] + (strip.column + column + v).min(job.columns - 1) * stride
                for v in range(kernel.vectors)
            ]
            sums = [[Variable(fn.const(F32 * lanes, 0)) for _ in channels] for _ in xs]

            def add(k: Value, stored: list[Value]) -> None:
                weights = [floats.widen(vector) for vector in stored]
                for x, cells in zip(xs, sums, strict=True):
                    values = (x + k * 4).load(F32 * lanes)
                    for cell, weight in zip(cells, weights, strict=True):
                        cell.set(fn.fma(weight, values, cell.get()))

            with fn.loop(whole, lanes) as k:
                for line in range(0, kernel.vectors * lanes * kind.size, 64):
                    (channels[0] + ahead + k * (kernel.vectors * kind.size) + line).prefetch()
                add(k, [(channel + k * kind.size).load(kind) for channel in channels])
            with fn.when(whole < job.depth):
                rest = job.depth - whole
                add(whole, [floats.load_some(c + whole * kind.size, kind, rest) for c in channels])
            for r, cells in enumerate(sums):
                for v, cell in enumerate(cells):
                    total = totals + (job.strip_columns * r + column + v) * 4
                    total.store(cell.get().reduce("fadd"))
        tiles.write(totals, first_row, kernel.rows, job, strip, kernel)


def sums(task: Value, job: Job, kernel: Kernel) -> None:
    """For a weight [depth, columns]: its rows, `kernel.vectors` at a time, add to the totals."""
    fn, strip, lanes = task.fn, job.strip(task, 1), kernel.lanes
    kind = floats.STORAGE[str(kernel.weight)] * lanes
    stride, whole = job.columns * kind.size, strip.columns // lanes * lanes
    share = job.strip_columns // kernel.vectors
    corner = strip.leaves[0] + strip.column * kind.size
    totals = fn.allocate(F32, kernel.rows * MAX_STRIP_COLUMNS)
    tiles.clear(totals, job.strip_columns * kernel.rows, kernel)
    xs = [activations.address(task * 0 + r, task * 0, job, kernel) for r in range(kernel.rows)]
    with fn.loop(job.depth, kernel.vectors) as k:
        # Past the last row x is zero, so any row will do.
        rows = [corner + (k + i).min(job.depth - 1) * stride for i in range(kernel.vectors)]
        values = [[(x + (k + i) * 4).load(F32).splat(lanes) for i in range(len(rows))] for x in xs]

        def add(column: Value, stored: list[Value]) -> None:
            weights = [floats.widen(vector) for vector in stored]
            for r, row_values in enumerate(values):
                home = totals + (job.strip_columns * r + column) * 4
                total = home.load(F32 * lanes)
                for weight, value in zip(weights, row_values, strict=True):
                    total = fn.fma(weight, value, total)
                home.store(total)

        # Memory is quickest in order, so each share of the columns fetches one of the next rows.
        with fn.loop(kernel.vectors) as i:
            ahead, first = corner + (k + kernel.vectors + i) * stride, i * share
            with fn.loop((first + share).min(whole), lanes, first) as column:
                for line in range(0, kernel.vectors * lanes * kind.size, 64):
                    (ahead + (column - first) * (kernel.vectors * kind.size) + line).prefetch()
                add(column, [(row + column * kind.size).load(kind) for row in rows])
        with fn.when(whole < strip.columns):
            rest = strip.columns - whole
            add(whole, [floats.load_some(row + whole * kind.size, kind, rest) for row in rows])
    tiles.write(totals, task * 0, kernel.rows, job, strip, kernel)
