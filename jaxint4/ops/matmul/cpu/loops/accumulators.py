"""Clearing and writing out the loops' float32 totals, which are rows on the stack."""

from jaxint4.ops.cpu import floats
from jaxint4.ops.cpu.ir import F32, Operand, Value
from jaxint4.ops.cpu.job import Job, Strip
from jaxint4.ops.matmul.cpu.kernel import Kernel


def clear(totals: Value, count: Operand, kernel: Kernel) -> None:
    with totals.fn.loop(count, kernel.lanes) as i:
        (totals + i * 4).store(totals.fn.const(F32 * kernel.lanes, 0))


def write(
    totals: Value, first_row: Value, rows: Operand, job: Job, strip: Strip, kernel: Kernel
) -> None:
    """Rounds rows of `job.strip_columns` totals into the result, leaving out all padding."""
    size = floats.STORAGE[kernel.out_type].size
    with totals.fn.loop((job.rows - first_row).min(rows)) as row:
        target = job.result + ((first_row + row) * job.columns + strip.column) * size
        source = totals + row * job.strip_columns * 4
        floats.store_row(target, source, strip.columns, kernel.out_type, kernel.lanes)
