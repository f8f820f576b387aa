"""Picks the kernel for a product, and cuts the product into tasks."""

import dataclasses
import itertools

from jax import Array

from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.packing import PANEL, round_up
from jaxint4.ops.cpu import floats, threads
from jaxint4.ops.cpu.job import Part, Sizes
from jaxint4.ops.cpu.processor import Processor
from jaxint4.ops.matmul.activations import LARGEST_CODE, RUN
from jaxint4.ops.matmul.cpu.kernel import OCTET, Arithmetic, Kernel, Method, Packing
from jaxint4.ops.matmul.cpu.loops import blocked, dense, rounded
from jaxint4.ops.matmul.product import Product, Weight

_LONGEST_SPAN = 128  # the sums of its digits still fit 16 bits
_BUFFER_STEPS = 128  # 32 KiB of decoded weights
# The weights that make another thread worthwhile, per four rows: fewer rows are memory-bound.
_WORK_PER_THREAD = 1 << 18
COPIES_PER_THREAD = 1 << 15
# Each is a multiple of every tile's rows.
MAX_BLOCK_ROWS = {"blocked": blocked.MAX_BLOCK_ROWS, "rounded": rounded.MAX_BLOCK_ROWS}
READ_WHOLE_ROWS = ("transposed", "dots", "sums")


def pick_kernel(x: Array, weight: Weight, product: Product, processor: Processor) -> Kernel:
    """`blocked` serves every weight-only product; the other loops are faster at few rows."""
    stored = _packing(weight) if isinstance(weight, QuantizedArray) else weight.dtype.name
    out_type = product.out_dtype.name if product.out_dtype.name in floats.STORAGE else "float32"
    can_pair = x.dtype.name == "bfloat16" and processor.has_bfloat16_dot
    can_pair &= stored == "bfloat16" or isinstance(stored, Packing)
    rows, vectors = (4, 4) if processor.lanes == 16 else (6, 2)
    general = Kernel(
        processor=processor,
        method="blocked",
        arithmetic="pairs" if can_pair else "floats",
        weight=stored,
        transposed=product.transposed,
        x_type=x.dtype.name,
        out_type=out_type,
        rows=rows,
        vectors=vectors,
        span=_BUFFER_STEPS * (2 if can_pair else 1),
    )
    if product.activations:
        return _rounded(general, x.shape[0], LARGEST_CODE[product.activations])
    if isinstance(stored, str):
        return _dense(general, x.shape[0])
    return _transposed(general, x.shape[0]) if product.transposed else _streamed(general, *x.shape)


def _rounded(general: Kernel, rows: int, largest_code: int) -> Kernel:
    # The tile height with the least work, counting the decoding for a tile as half a row.
    tile = min(range(1, 5), key=lambda tile: -(-rows // tile) * (tile + 0.5))
    vectors = 4 if general.lanes == 16 or tile <= 2 else 2
    span = min(general.packing.group or RUN, RUN)
    kernel = _variant(general, "rounded", "bytes", tile, vectors, span)
    return dataclasses.replace(kernel, largest_code=largest_code)


def _dense(general: Kernel, rows: int) -> Kernel:
    is_wide = general.lanes == 16
    if general.transposed and rows <= (32 if is_wide and general.arithmetic == "floats" else 16):
        tile = _even_share(rows, 4 if is_wide else 2)
        return _variant(general, "dots", "floats", tile, 1 if tile <= 2 else 4)
    if not general.transposed and rows <= (24 if is_wide else 4):
        return _variant(general, "sums", "floats", rows, 4)
    return general


def _transposed(general: Kernel, rows: int) -> Kernel:
    most, tile = (6, 3) if general.lanes == 16 else (4, 1)
    if rows > most:
        return general
    return _variant(general, "transposed", "floats", _even_share(rows, tile), 1)


def _streamed(general: Kernel, rows: int, depth: int) -> Kernel:
    packing, is_wide = general.packing, general.lanes == 16
    span = round_up(_even_share(packing.group or 64, _LONGEST_SPAN), OCTET)
    span = min(span, packing.group or span)
    arithmetic = general.arithmetic if packing.bits == 4 else "floats"
    has_digits = not packing.levels and (packing.bits == 4 or general.processor.has_byte_dot)
    if has_digits and arithmetic == "floats" and rows == 1:
        kernel = _variant(general, "streamed", "digits", 1, 4 if is_wide else 2, span)
    else:
        tile = _even_share(rows, 8 if is_wide else 4)
        vectors = 4 if tile <= (4 if is_wide else 1) else 2
        kernel = _variant(general, "streamed", arithmetic, tile, vectors, span)
    fits = rows <= (96 if is_wide else 8) and kernel.span_octets <= -(-depth // OCTET)
    return kernel if fits else general


def _variant(
    base: Kernel, method: Method, arithmetic: Arithmetic, rows: int, vectors: int, span: int = 128
) -> Kernel:
    return dataclasses.replace(
        base, method=method, arithmetic=arithmetic, rows=rows, vectors=vectors, span=span
    )


def lay_out(
    x: Array, weights: tuple[Weight, ...], product: Product, kernel: Kernel
) -> tuple[Sizes, list[Part]]:
    rows, depth = x.shape
    widths = [product.columns(weight) for weight in weights]
    limit = threads.thread_limit()
    workers = workers_for(-(-rows // 4) * depth * sum(widths))

    strip_columns = PANEL
    if kernel.method == "sums":  # long runs of each row, the same number for every thread
        widest = (dense.MAX_TOTALS // rows // PANEL - 1) * PANEL
        count = round_up(-(-widths[0] // widest), workers)
        # An odd number of panels, or the rows' totals would evict each other from the cache.
        strip_columns = round_up(-(-widths[0] // count), PANEL) | PANEL
    counts = [-(-width // strip_columns) for width in widths]
    strips = sum(counts)

    tasks, block_rows = strips, kernel.rows
    if kernel.method in MAX_BLOCK_ROWS:
        # Smaller blocks decode more often, but keep all threads busy on a narrow weight.
        wanted = min(-(-4 * workers // strips), max(1, rows // 96)) if workers > 1 else 1
        longest = min(MAX_BLOCK_ROWS[kernel.method], -(-rows // wanted))
        block_rows = round_up(_even_share(rows, longest), kernel.rows)
        tasks *= -(-rows // block_rows)
    blocks = -(-rows // block_rows)
    if kernel.method in READ_WHOLE_ROWS:
        blocks, block_rows = blocks * block_rows, 1

    packed = weights[0] if isinstance(weights[0], QuantizedArray) else None
    sizes = Sizes(
        rows=rows,
        depth=depth,
        columns=sum(widths),
        spans=kernel.span_count(depth),
        blocks=blocks,
        block_rows=block_rows,
        strips=strips,
        strip_columns=strip_columns,
        octets=-(-packed.inputs // OCTET) if packed else 0,
        groups=packed.scales.shape[1] if packed else 0,
        parts=len(weights),
        tasks=tasks,
        threads=min(workers, tasks),
        prepare_threads=min(limit, rows, rows * depth // COPIES_PER_THREAD),
    )
    firsts = (itertools.accumulate(lengths, initial=0) for lengths in (counts, widths))
    return sizes, list(map(Part, *firsts, widths))


def workers_for(work: int) -> int:
    return max(1, min(threads.thread_limit(), work // _WORK_PER_THREAD))


def _packing(weight: QuantizedArray) -> Packing:
    fmt, scale_type = weight.format, weight.scales.dtype.name
    group, has_meta = fmt.kernel_group(weight.inputs), bool(fmt.scale_codec.meta_bits)
    return Packing(fmt.bits, fmt.levels, fmt.has_zero_points, group, scale_type, has_meta)


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal pieces, none over `most`, that cover the total."""
    pieces = -(-total // most)
    return -(-total // pieces)
