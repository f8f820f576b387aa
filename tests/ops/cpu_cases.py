"""Random products for the CPU kernel, and what NumPy says they come to."""

import jax.numpy as jnp
import numpy as np

import jaxint4 as j4
from jaxint4.ops.cpu import processor
from jaxint4.ops.matmul import cpu
from jaxint4.ops.matmul.activations import byte_levels
from jaxint4.ops.matmul.product import Product

HOST = processor.host()
TYPES = ("float32", "bfloat16", "float16")
REMOVED = {
    "host": (),
    "plain avx512": ("avx512vnni", "avx512bf16", "avx512fp16", "avx10", "amx"),
    "avx-vnni": ("avx512", "avx10", "amx"),
    "avx2": ("avx512", "avx10", "amx", "avxvnni", "gfni"),
}


def without(name):
    """This processor, cut down to one of the instruction sets."""
    features = frozenset(f for f in HOST.features if not f.startswith(REMOVED[name]))
    return processor.Processor(HOST.name, features)


def random_packed(rng, inputs, outputs, fmt, scale_type="bfloat16", in_bytes=False):
    """Random bits as a weight, padding too, and the matrix that the layout says they stand for."""
    panels, padded, bits = -(-outputs // 64), inputs + -inputs % 8, fmt.bits
    length = min(fmt.group_size or inputs, inputs)
    groups = 1 if length == inputs else -(-padded // length)
    quads, k, mask = -(-groups // 4), np.arange(inputs), 2**bits - 1
    g, place = k // length, k % (32 // bits)

    words = rng.integers(0, 2**32, (panels, padded * bits // 32, 64), np.uint32)
    codes = words[:, k // (32 // bits)] >> (place % 2 * 16 + place // 2 * bits)[:, None] & mask
    zeros, zero, meta = None, 2 ** (bits - 1), None
    if fmt.has_zero_points:
        zeros = rng.integers(0, 2 ** (4 * bits), (panels, quads, 64), f"uint{4 * bits}")
        zero = zeros[:, g // 4] >> (g % 4 * bits)[:, None] & mask
    if fmt.double_quant:
        scales = rng.integers(0, 256, (panels, groups, 64), np.uint8)
        top, stride = (rng.integers(*ends, (panels, quads)) for ends in ((15000, 15500), (1, 4)))
        meta = (top << 16 | stride).astype(np.int32)
        patterns = top[:, g // 4, None] - scales[:, g] * stride[:, g // 4, None]
        factors = (patterns << 16).astype(np.int32).view(np.float32)
    else:
        scales = rng.uniform(0.002, 0.02, (panels, groups, 64)).astype(scale_type)
        factors = scales[:, g]
    table = np.multiply(*byte_levels(fmt.levels)) if fmt.levels and in_bytes else fmt.levels
    levels = np.array(table)[codes] if fmt.levels else codes - zero
    matrix = (levels * factors.astype(float)).swapaxes(0, 1).reshape(inputs, -1)[:, :outputs]
    static = fmt, (inputs, outputs), (0,), np.dtype("float32"), "panels"
    return j4.QuantizedArray(words, scales, zeros, meta, *static), matrix


def random_case(rng):
    """Returns x, the weights, the product and the float64 matrix that x is multiplied by."""
    inputs = int(rng.choice([rng.integers(1, 40), rng.integers(40, 700), 64 * rng.integers(1, 9)]))
    widths = [int(rng.choice([rng.integers(1, 300), 128])) for _ in range(rng.integers(1, 4))]
    rows = int(rng.choice([1, 1, 2, *rng.integers((3, 9, 34), (9, 34, 200)), 530]))
    activations = rng.choice([None, None, None, None, "int8", "int4"])
    is_dense, transposed = (not activations and bool(rng.random() < 0.3) for _ in range(2))
    if is_dense:
        weight = rng.standard_normal((inputs, widths[0])).astype(rng.choice(TYPES))
        made = [(weight, weight.astype(float))]
    else:
        grid = str(rng.choice(["int4", "int4", "nf4", "fp4", "int8"]))
        group = rng.choice([None, 1, 3, 12, 16, 32, 33, 64, 64, 100, 128, 129, 256])
        symmetric = grid.startswith("int") and bool(rng.random() < 0.4)
        fmt = j4.Format(grid, group, symmetric, rng.choice([None, None, "int8"]))
        scale_type, widths = rng.choice(TYPES), widths[:1] if transposed else widths
        made = [random_packed(rng, inputs, width, fmt, scale_type, activations) for width in widths]
    weights, matrices = zip(*made, strict=True)
    matrix = matrices[0].T if transposed else np.concatenate(matrices, axis=1)
    x = rng.standard_normal((rows, len(matrix))).astype(rng.choice(TYPES))
    out_dtype = np.dtype(rng.choice(["float32", "float32", *TYPES]))
    return x, weights, Product(transposed, out_dtype, activations), matrix


def rounded(x, activations):
    """The codes are found in float32, where ties fall as they do in the kernel."""
    largest = np.float32(127 if activations == "int8" else 7)
    runs = np.split(np.float32(x), range(64, x.shape[1], 64), axis=1)
    peaks = [abs(run).max(1, keepdims=True) for run in runs]
    pairs = zip(runs, peaks, strict=True)
    return np.hstack([np.round(r * (largest / p)) * (p.astype(float) / largest) for r, p in pairs])


def assert_right(result, x, weights, product, matrix):
    """Each element is within rounding of its own terms, so one wrong weight shows."""
    seen = rounded(x, product.activations) if product.activations else x.astype(float)
    exact, size = seen @ matrix, abs(seen) @ abs(matrix)
    choice = cpu.plan.pick_kernel(x, weights[0], product, processor.host())
    precision = 2.0**-8 if choice.arithmetic == "pairs" else 1e-6
    limits = jnp.finfo(product.out_dtype)
    allowed = precision * size + float(limits.eps) / 2 * abs(exact) + float(limits.tiny)
    assert (result.shape, result.dtype) == (exact.shape, product.out_dtype)
    assert (abs(np.asarray(result, float) - exact) <= allowed).all(), choice
