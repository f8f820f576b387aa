"""The loop for a few rows times a packed weight's transpose, which sums across the channels."""

from jaxint4.core.formats.packing import PANEL
from jaxint4.ops.cpu.ir import F32, Value, Variable
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.matmul.cpu import activations
from jaxint4.ops.matmul.cpu.kernel import OCTET, Kernel
from jaxint4.ops.matmul.cpu.loops import accumulators
from jaxint4.ops.matmul.cpu.packed import WORD_ROW, Panel

_PANELS_AHEAD = 4


def compute(task: Value, job: Job, kernel: Kernel) -> None:
    """A task is 64 of the weight's inputs. Each has a vector of sums, added up at the end."""
    fn, strip, lanes = task.fn, job.strip(task, kernel.packing.leaves), kernel.lanes
    count = kernel.rows * PANEL
    vectors, totals = fn.allocate(F32 * lanes, count), fn.allocate(F32, count)
    with fn.loop(job.blocks, kernel.rows) as first_row:
        xs = [activations.address(first_row + r, task * 0, job, kernel) for r in range(kernel.rows)]
        accumulators.clear(vectors, count * lanes, kernel)
        with fn.loop(job.depth, PANEL) as channel, fn.loop(strip.columns, OCTET) as i:
            panel, ahead = (
                Panel(strip.leaves, channel // PANEL + n, job, kernel) for n in (0, _PANELS_AHEAD)
            )
            octet = (strip.column + i) // OCTET
            ahead.prefetch_group(panel.group_of(strip.column + i))
            homes = [vectors + (i + r * PANEL) * (4 * lanes) for r in range(kernel.rows)]
            sums = [
                [Variable((home + 4 * lanes * k).load(F32 * lanes)) for k in range(OCTET)]
                for home in homes
            ]
            with fn.loop(PANEL, lanes) as column:
                for word in range(panel.words_per_octet):
                    (ahead.word_address(octet, column) + word * WORD_ROW).prefetch()
                values = [(x + (channel + column) * 4).load(F32 * lanes) for x in xs]
                for k, weights in enumerate(panel.values(octet, column)):
                    for cells, value in zip(sums, values, strict=True):
                        cells[k].set(fn.fma(weights, value, cells[k].get()))
            for home, cells in zip(homes, sums, strict=True):
                for k, cell in enumerate(cells):
                    (home + 4 * lanes * k).store(cell.get())
        with fn.loop(count) as i:
            (totals + i * 4).store((vectors + i * (4 * lanes)).load(F32 * lanes).reduce("fadd"))
        accumulators.write(totals, first_row, kernel.rows, job, strip, kernel)
