"""Copies x into the form and order that the inner loops read: [block, span, row, inputs].

Zeros fill whatever is not x: the rows that complete a tile, the end of the last span, and the part
of an octet that belongs to a neighbouring group. So the inner loops need no edge cases.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxint4.ops.cpu import floats, integers
from jaxint4.ops.cpu.ir import F32, I1, I8, I32, I64, Function, Value, Variable
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.matmul.cpu.kernel import OCTET, Kernel

# Fixed point is used only if each activation keeps this relative precision, so 16-bit ones are
# exact. A float32 one is also within 2**-30 of its span's largest.
_LEAST_PRECISION = 2.0**16
_UNIT_OFFSET = 16  # in the record that follows a span's digits, after the four sums


class Span(NamedTuple):
    group: Value
    first_octet: Value
    start: Value
    stop: Value


def locate(index: Value, job: Job, kernel: Kernel) -> Span:
    """Says which inputs a span holds."""
    group, start, stop = index.fn.const(I64, 0), index * kernel.span, job.depth
    if kernel.group:
        per_group = -(-kernel.group // kernel.span)
        group = index // per_group
        start = group * kernel.group + index % per_group * kernel.span
        stop = stop.min((group + 1) * kernel.group)
    first_octet = start // OCTET
    if kernel.method == "streamed":  # it reads whole spans, so the last may have to start early
        first_octet = first_octet.min(job.octets - kernel.span_octets)
    return Span(group, first_octet, start, stop.min(start + kernel.span))


def address(block: Value, span: Value, job: Job, kernel: Kernel) -> Value:
    """Where the first row of a block's span is prepared."""
    return job.scratch + (block * job.spans + span) * job.block_rows * kernel.span_bytes


def emit_prepare(fn: Function, kernel: Kernel) -> None:
    """Writes the body of `prepare(job, row)`."""
    job, row = Job(fn.arguments[0]), fn.arguments[1]
    kind, width = floats.STORAGE[kernel.x_type] * OCTET, kernel.span_octets * OCTET
    block, offset = row // job.block_rows, row % job.block_rows * kernel.span_bytes
    padded = fn.allocate(kind, kernel.span_octets)
    with fn.loop(job.spans) as index:
        span = locate(index, job, kernel)
        given = job.x + (row * job.depth + span.start) * kind.size
        count = (row < job.rows).choose(span.stop - span.start, 0)
        source = Variable(given)
        with fn.when(count < width):
            with fn.loop(kernel.span_octets) as i:
                (padded + i * (OCTET * kind.size)).store(Value(fn, kind, "zeroinitializer"))
            skipped = span.start - span.first_octet * OCTET
            fn.copy(padded + skipped * kind.size, given, count * kind.size)
            source.set(padded)

        def octet(i: Value) -> Value:
            stored = (source.get() + i * (OCTET * kind.size)).load(kind)
            return stored if kernel.arithmetic == "pairs" else floats.widen(stored)

        target = address(block, index, job, kernel) + offset
        is_plain = fn.const(I1, 1)
        if kernel.arithmetic == "digits":
            is_plain = _write_digits(target, octet, kernel).equals(0)
        with fn.when(is_plain), fn.loop(kernel.span_octets) as i:
            (target + i * kernel.octet_bytes).store(octet(i))


def unit_of(span: Value, kernel: Kernel) -> Value:
    """The bits of a prepared span's unit; zero if the span holds floats instead of digits."""
    return (span + (kernel.span_octets * kernel.octet_bytes + _UNIT_OFFSET)).load(I32)


def _write_digits(target: Value, octet: Callable[[Value], Value], kernel: Kernel) -> Value:
    """Writes a span in fixed point, as signed bytes: x = unit * sum(digit[d] * 256**d).

    After the digits come each digit position's negated sum, for the zero points, and then the unit.
    Returns the unit, which is zero if the span's range is too wide for fixed point or not finite.
    """
    fn, places = target.fn, kernel.digits
    peak = Variable(fn.const(I32 * OCTET, 0))
    with fn.loop(kernel.span_octets) as i:
        peak.set(peak.get().max(floats.magnitude(octet(i))))
    exponent = peak.get().reduce("smax") >> 23
    # A power of two that puts the peak just under a quarter of the digits' range.
    unit = (exponent - (8 * places - 3)).max(1)
    per_unit = ((fn.const(I32, 254) - unit) << 23).view(F32).splat(OCTET)
    carries = int.from_bytes(b"\x80" * (places - 1))
    order = [4 * k + place for place in range(4) for k in integers.BYTE_ORDER[kernel.packing.bits]]
    sums, excess = Variable(fn.const(I64 * 4, 0)), Variable(fn.const(I32 * OCTET, 0))
    with fn.loop(kernel.span_octets) as i:
        values = octet(i)
        whole = integers.nearest(values * per_unit)
        error = whole.cast("sitofp", F32) * (unit << 23).view(F32).splat(OCTET) - values
        excess.set(
            excess.get().max(floats.magnitude(error * _LEAST_PRECISION) - floats.magnitude(values))
        )
        digits = ((whole + carries) ^ carries).view(I8).shuffle(order)
        (target + i * kernel.octet_bytes).store(digits)
        biased = fn.call("llvm.x86.avx2.psad.bw", I64 * 4, digits ^ -128, fn.const(I8 * 32, 0))
        sums.set(sums.get() - biased + 128 * OCTET)
    is_faithful = excess.get().reduce("smax").equals(0) & (exponent < 255) & (unit > 1)
    record, bits = (
        target + kernel.span_octets * kernel.octet_bytes,
        is_faithful.choose(unit << 23, 0),
    )
    record.store(sums.get().cast("trunc", I32))
    (record + _UNIT_OFFSET).store(bits)
    return bits
