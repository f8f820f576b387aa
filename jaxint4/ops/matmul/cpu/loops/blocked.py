"""The loop for many rows.

One span of 64 columns is decoded into a buffer that stays in cache, and every row
of a block is multiplied by it. Only the filling of that buffer depends on the kind of weight.
"""

import itertools

from jaxint4.core.formats.packing import PANEL
from jaxint4.ops.cpu import floats
from jaxint4.ops.cpu.ir import BF16, F32, I16, I64, Value, Variable
from jaxint4.ops.cpu.job import Job, Strip
from jaxint4.ops.matmul.cpu import activations
from jaxint4.ops.matmul.cpu.arithmetic import arithmetic_of
from jaxint4.ops.matmul.cpu.kernel import OCTET, Kernel, Packing
from jaxint4.ops.matmul.cpu.loops import accumulators
from jaxint4.ops.matmul.cpu.packed import WORD_ROW, Panel

MAX_BLOCK_ROWS = 516  # their totals take 129 KiB of stack
_DENSE_AHEAD = 32  # rows; at a power-of-two stride, more would evict each other
_STEP_BYTES = 4 * PANEL  # of the buffer


def compute(task: Value, job: Job, kernel: Kernel) -> None:
    """A task is 64 columns of one block of rows."""
    fn, block = task.fn, task // job.strips
    is_packed = isinstance(kernel.weight, Packing)
    strip = job.strip(task % job.strips, kernel.packing.leaves if is_packed else 1)
    totals = fn.allocate(F32, MAX_BLOCK_ROWS * PANEL)
    buffer = fn.allocate(F32, kernel.span_octets * arithmetic_of(fn, kernel).steps * PANEL)
    accumulators.clear(totals, job.block_rows * PANEL, kernel)
    with fn.loop(job.spans) as index:
        span = activations.locate(index, job, kernel)
        _fill(buffer, span, strip, job, kernel)
        x = activations.address(block, index, job, kernel)
        octets = (span.stop - span.start + (OCTET - 1)) // OCTET
        with (
            fn.loop(job.block_rows, kernel.rows) as row,
            fn.loop(strip.columns, kernel.vectors * kernel.lanes) as column,
        ):
            tile = totals + (row * PANEL + column) * 4
            _add_span(tile, x + row * kernel.span_bytes, buffer + column * 4, octets, kernel)
    accumulators.write(totals, block * job.block_rows, job.block_rows, job, strip, kernel)


def _add_span(tile: Value, x: Value, buffer: Value, octets: Value, kernel: Kernel) -> None:
    fn, math, kind = x.fn, arithmetic_of(x.fn, kernel), F32 * kernel.lanes
    offsets = [4 * v * kernel.lanes for v in range(kernel.vectors)]
    addresses = {(r, o): tile + (r * 4 * PANEL + o) for r in range(kernel.rows) for o in offsets}
    sums = {at: Variable(address.load(kind)) for at, address in addresses.items()}
    per_pass = kernel.rows * kernel.octet_bytes
    with fn.loop(octets) as i:
        for line in range(0, per_pass, 64):  # the next tile's activations
            (x + i * per_pass + (kernel.rows * kernel.span_bytes + line)).prefetch()
        weights, octet = buffer + i * (math.steps * _STEP_BYTES), x + i * kernel.octet_bytes
        for step in range(math.steps):
            loaded = {o: (weights + (step * _STEP_BYTES + o)).load(kind) for o in offsets}
            for r in range(kernel.rows):
                value = math.broadcast(octet + r * kernel.span_bytes, step)
                for o in offsets:
                    sums[r, o].set(math.add_product(sums[r, o].get(), [loaded[o]], value))
            fn.fence()
    for at, address in addresses.items():
        address.store(sums[at].get())


def _fill(buffer: Value, span: activations.Span, strip: Strip, job: Job, kernel: Kernel) -> None:
    """Decodes the weights of a span and a strip to [step, column]."""
    fn, lanes, first_column = buffer.fn, kernel.lanes, strip.number * PANEL
    read = _read_packed if isinstance(kernel.weight, Packing) else _read_dense
    per_step = 2 if kernel.arithmetic == "pairs" else 1
    height = lanes if kernel.transposed else OCTET
    square = fn.allocate(F32 * lanes, lanes)
    with fn.loop(span.stop - span.start, height) as i, fn.loop(PANEL, lanes) as column:
        if kernel.transposed:
            with fn.loop(lanes, OCTET) as j:
                octet = read(first_column + column + j, span.start + i, strip, job, kernel)
                for k, vector in enumerate(octet):
                    (square + (j + k) * (4 * lanes)).store(vector)
            rows = _transpose([(square + 4 * lanes * k).load(F32 * lanes) for k in range(lanes)])
        else:
            rows = read(span.start + i, first_column + column, strip, job, kernel)
        if per_step == 2:
            rows = [_pair(even, odd) for even, odd in itertools.batched(rows, 2)]
        target = buffer + i * (_STEP_BYTES // per_step) + column * 4
        for step, vector in enumerate(rows):
            (target + step * _STEP_BYTES).store(vector)


def _read_packed(row: Value, column: Value, strip: Strip, job: Job, kernel: Kernel) -> list[Value]:
    """Eight rows of the stored matrix, a vector of each. Past its edge, any finite numbers."""
    panel = Panel(strip.leaves, column // PANEL if kernel.transposed else strip.number, job, kernel)
    octet, lane = (row // OCTET).min(job.octets - 1), column % PANEL
    # What the next span reads: further down this panel, or the same place in later ones.
    ahead = job.octets * (kernel.span // PANEL) if kernel.transposed else kernel.span_octets
    for word in range(panel.words_per_octet):
        (panel.word_address(octet + ahead, lane) + word * WORD_ROW).prefetch()
    return panel.values(octet, lane)


def _read_dense(row: Value, column: Value, strip: Strip, job: Job, kernel: Kernel) -> list[Value]:
    """Eight rows of the stored matrix, a vector of each. Past its edge, zeros."""
    fn, kind = row.fn, floats.STORAGE[str(kernel.weight)] * kernel.lanes
    height, width = (job.columns, job.depth) if kernel.transposed else (job.depth, job.columns)
    ahead = fn.const(I64, 4 * _DENSE_AHEAD) if kernel.transposed else width * _DENSE_AHEAD
    rows = fn.allocate(F32 * kernel.lanes, OCTET)
    with fn.loop(OCTET) as i:
        source = strip.leaves[0] + ((row + i) * width + column) * kind.size
        (source + ahead * kind.size).prefetch()
        stored = floats.load_some(source, kind, (row + i < height).choose(width - column, 0))
        (rows + i * (4 * kernel.lanes)).store(floats.widen(stored))
    return [(rows + 4 * kernel.lanes * i).load(F32 * kernel.lanes) for i in range(OCTET)]


def _transpose(rows: list[Value]) -> list[Value]:
    """Each round interleaves the first half of the rows with the second."""
    size, half = len(rows), len(rows) // 2
    orders = [[start + i // 2 + i % 2 * size for i in range(size)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        rows = [rows[i].shuffle(order, rows[i + half]) for i in range(half) for order in orders]
    return rows


def _pair(even: Value, odd: Value) -> Value:
    """Rounds two inputs' weights to bfloat16, side by side in each lane."""
    both = even.fn.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", BF16 * 32, odd, even)
    return both.view(I16).shuffle([i // 2 + i % 2 * 16 for i in range(32)])
