"""Rounds x as `ops.matmul.activations` defines, and stores it for `rounded`: [block, span, row].

A span is the part of one run of x that lies in one group of the weight, so it has one scale on
each side. Its record holds the run's scale (`STEP`), the negated sum of its codes, and the codes of
the octets that it touches, with zeros for inputs outside it. If the weight has no zero points, the
sum is already multiplied by the byte that stands for zero.
"""

from jaxint4.ops.cpu import floats, integers
from jaxint4.ops.cpu.ir import F32, I8, I32, Function, Value, add_up
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.matmul.activations import LEAST_PEAK, RUN
from jaxint4.ops.matmul.cpu import activations
from jaxint4.ops.matmul.cpu.activations import Span
from jaxint4.ops.matmul.cpu.kernel import OCTET, Kernel

STEP, SUM, CODES = 0, 4, 8  # byte offsets in a record
TABLE_OFFSET = 128  # makes a table's bytes unsigned


def locate(index: Value, job: Job, kernel: Kernel) -> Span:
    """Says which inputs a span holds. It is empty if its run overlaps too few groups."""
    start = index // kernel.spans_per_run * RUN
    group, stop = index * 0, job.depth.min(start + RUN)
    if length := kernel.packing.group:
        group = start // length + index % kernel.spans_per_run
        start, stop = start.max(group * length), stop.min((group + 1) * length)
    return Span(group, start // OCTET, start, stop)


def emit_prepare(fn: Function, kernel: Kernel) -> None:
    """Writes the body of `prepare(job, row)`."""
    job, row = Job(fn.arguments[0]), fn.arguments[1]
    kind, count = floats.STORAGE[kernel.x_type] * RUN, kernel.spans_per_run
    block, offset = row // job.block_rows, row % job.block_rows * kernel.span_bytes
    order = [i + k for i in range(0, RUN, OCTET) for k in integers.BYTE_ORDER[kernel.packing.bits]]
    packing = kernel.packing
    zero = 1 if packing.has_zeros else TABLE_OFFSET if packing.levels else 1 << (packing.bits - 1)
    window = fn.allocate(I8, 2 * RUN)
    with fn.loop(job.depth, RUN) as first:
        given = job.x + (row * job.depth + first) * kind.size
        stored = floats.load_some(given, kind, (row < job.rows).choose(job.depth - first, 0))
        codes, step = _round(floats.widen(stored), kernel)
        codes = codes.shuffle(order)
        with fn.loop(count) as piece:
            index = first // RUN * count + piece
            span, own = locate(index, job, kernel), codes
            if count > 1:
                start, stop = (
                    (edge - first).min(RUN).cast("trunc", I8).splat(RUN)
                    for edge in (span.start, span.stop)
                )
                places = fn.vector(I8, order)
                own = ((places >= start) & (places < stop)).choose(codes, 0)
                window.store(own)
            record = activations.address(block, index, job, kernel) + offset
            (record + STEP).store(step)
            (record + SUM).store(_sum(own, kernel) * -zero)
            if count > 1:
                skipped = (span.first_octet * OCTET - first).min(RUN)
                own = (window + skipped).load(I8 * (kernel.span_octets * OCTET))
            (record + CODES).store(own)


def _round(run: Value, kernel: Kernel) -> tuple[Value, Value]:
    """Returns a run's codes and step. If it is not finite, they multiply to NaN."""
    fn, lanes = run.fn, kernel.lanes
    least = fn.const(F32, LEAST_PEAK).view(I32)
    peak = floats.magnitude(run).reduce("smax").max(least).view(F32)
    scaled = run * (fn.const(F32, kernel.largest_code) / peak).splat(RUN)
    parts = [integers.nearest(scaled.shuffle(range(i, i + lanes))) for i in range(0, RUN, lanes)]
    while len(parts) > 1:
        both = range(2 * parts[0].type.lanes)
        parts = [low.shuffle(both, high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0].cast("trunc", I8), peak * (1 / kernel.largest_code)


def _sum(codes: Value, kernel: Kernel) -> Value:
    size = 4 * kernel.lanes
    ones = codes.fn.const(I8 * size, 1)
    parts = (codes.shuffle(range(i, i + size)) for i in range(0, RUN, size))
    pairs = add_up(integers.byte_pairs(ones, part) for part in parts)
    return integers.short_pairs(pairs, codes.fn.const(pairs.type, 1)).reduce("add")
