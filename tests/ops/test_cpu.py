"""The CPU kernel against NumPy, on each instruction set that this machine can run."""

import ctypes
import dataclasses
import mmap
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.ops import cpu
from jaxint4.ops.activations import byte_levels
from jaxint4.ops.cpu import ffi, processor
from jaxint4.ops.product import Product

HOST = processor.host()
TYPES = ("float32", "bfloat16", "float16")
FLOAT32 = Product(False, np.dtype("float32"))
REMOVED = {
    "host": (),
    "plain avx512": ("avx512vnni", "avx512bf16", "avx512fp16", "avx10", "amx"),
    "avx-vnni": ("avx512", "avx10", "amx"),
    "avx2": ("avx512", "avx10", "amx", "avxvnni", "gfni"),
}

pytestmark = pytest.mark.skipif(not HOST.is_supported, reason="needs Linux on x86-64 with AVX2")


@pytest.fixture(params=REMOVED)
def instruction_set(request, monkeypatch):
    features = frozenset(f for f in HOST.features if not f.startswith(REMOVED[request.param]))
    if request.param != "host" and features == HOST.features:
        pytest.skip("the same as the host's")
    monkeypatch.setattr(processor, "host", lambda: processor.Processor(HOST.name, features))
    return list(REMOVED).index(request.param)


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
        meta = (top << 16 | stride).astype(np.int32).view(np.float32)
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
    rows = int(rng.choice([1, 1, 2, rng.integers(3, 9), rng.integers(9, 200), 530]))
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


def run(x, weights, product=FLOAT32):
    return np.asarray(jax.jit(lambda x, ws: cpu.multiply(x, ws, product))(x, weights))


@pytest.mark.parametrize("seed", range(30))
def test_random_products_match_numpy(instruction_set, seed, monkeypatch):
    monkeypatch.setenv("JAXINT4_NUM_THREADS", str(1 + seed % 3))
    x, weights, product, matrix = random_case(np.random.default_rng([instruction_set, seed]))
    assert_right(run(x, weights, product), x, weights, product, matrix)


def guarded(array, side):
    """A copy that starts (side 0) or ends (side 1) at a page that faults when touched."""
    page, size = mmap.PAGESIZE, array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + side * (size - array.nbytes)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def call_handler(handler, operands, results, plan):
    """Stands in for XLA, so that the test decides where every buffer lies."""
    alive = []

    def block(slots):
        alive.append(np.array(slots, np.uint64))
        return alive[-1].ctypes.data

    def struct(fields):
        by_slot = {ffi.OFFSETS[name] // 8: value for name, value in fields.items()}
        return block([by_slot.get(slot, 0) for slot in range(24)])

    def buffers(arrays):
        return block([struct({"Buffer.data": array.ctypes.data}) for array in arrays])

    attribute = struct({"Array.size": plan.size, "Array.data": plan.ctypes.data})
    frame = {
        "CallFrame.args.size": len(operands),
        "CallFrame.args.args": buffers(operands),
        "CallFrame.rets.rets": buffers(results),
        "CallFrame.attrs.attrs": block([attribute]),
    }
    assert handler(struct(frame)) is None


@pytest.mark.parametrize("seed", range(100, 130))
def test_nothing_is_touched_outside_the_buffers(instruction_set, seed, monkeypatch):
    handlers = {}
    monkeypatch.setattr(cpu, "_target", cpu._target.__wrapped__)
    monkeypatch.setattr(jax.ffi, "pycapsule", lambda handler: handler)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda n, h, **_: handlers.update({n: h}))

    def ffi_call(target, types):
        def call(*operands, plan):
            for side in (0, 1):
                # Bytes of 255 are NaNs, which spoil the result if read before they are written.
                blanks = (np.full(t.size * t.dtype.itemsize, 255, np.uint8) for t in types)
                results = [guarded(blank, side) for blank in blanks]
                call_handler(handlers[target], [guarded(a, side) for a in operands], results, plan)
            return results[0].view(types[0].dtype).reshape(types[0].shape), None

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
    x, weights, product, matrix = random_case(np.random.default_rng([instruction_set, seed]))
    assert_right(cpu.multiply(x, weights, product), x, weights, product, matrix)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("outlier", [300, 1e5, 1e30])
def test_an_outlier_leaves_its_neighbours_their_precision(instruction_set, dtype, outlier):
    rng = np.random.default_rng(0)
    weight, matrix = random_packed(rng, 128, 640, j4.INT4)
    x = rng.standard_normal((1, 128)).astype(dtype)
    x[0, 5] = min(outlier, float(jnp.finfo(dtype).max))
    blind = matrix[5] == 0  # these channels must not notice it
    error = (run(x, (weight,)) - x.astype(float) @ matrix)[0, blind]
    assert blind.any()
    assert np.linalg.norm(error) < 1e-6 * np.linalg.norm(matrix[:, blind])


@pytest.mark.parametrize("magnitude", [0, 1e-31, 1e-25, 1e30])
def test_extreme_magnitudes(magnitude):
    rng = np.random.default_rng(0)
    weight, matrix = random_packed(rng, 128, 64, j4.INT4)
    x = (magnitude * rng.standard_normal((1, 128))).astype(np.float32)
    assert_right(run(x, (weight,)), x, (weight,), FLOAT32, matrix)


def test_the_largest_codes_and_digits_do_not_overflow(instruction_set):
    for fmt in (j4.Format(group_size=128), j4.Format("int8", 128)):
        weight, _ = random_packed(np.random.default_rng(0), 256, 64, fmt)
        leaves = np.full_like(weight.words, 2**32 - 1), np.ones_like(weight.scales)
        weight = dataclasses.replace(weight, words=leaves[0], scales=leaves[1])
        weight = dataclasses.replace(weight, zeros=np.zeros_like(weight.zeros))
        x = np.full((1, 256), -0x3F808080, np.float32)
        np.testing.assert_allclose(run(x, (weight,)), x.sum() * (2**fmt.bits - 1), 1e-5)


@pytest.mark.parametrize("rows", [1, 2, 5, 100])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_row_alone(rows, bad):
    weight, _ = random_packed(np.random.default_rng(0), 128, 70, j4.INT4)
    x = np.ones((rows, 128), np.float32)
    x[0, 77] = bad
    finite = np.isfinite(run(x, (weight,), Product(False, np.dtype("bfloat16"))))
    assert not finite[0].any()
    assert finite[1:].all()


def test_sums_are_float32_for_float16_activations():
    weight = j4.quantize(np.full((128, 1), 0.01, np.float32), j4.INT4)
    result = j4.matmul(jnp.full((3, 128), 2000, jnp.float16), weight, implementation="cpu")
    np.testing.assert_allclose(np.asarray(result, float), 2560, 0.01)


@pytest.mark.parametrize("rows", [1, 2, 4, 16])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_wide_dense_head(instruction_set, rows, transposed):
    rng = np.random.default_rng(rows)
    matrix = rng.standard_normal((70, 40001), np.float32).astype("bfloat16")
    x, product = rng.standard_normal((rows, 70), np.float32), Product(transposed, FLOAT32.out_dtype)
    weights = (matrix.T if transposed else matrix,)
    assert_right(run(x, weights, product), x, weights, product, matrix.astype(float))


def test_another_layout_is_repacked():
    rng = np.random.default_rng(0)
    weight, matrix = random_packed(rng, 100, 70, j4.Format(group_size=32, double_quant="int8"))
    x = rng.standard_normal((2, 100), np.float32)
    assert_right(run(x, (weight.with_layout("tiles"),)), x, (weight,), FLOAT32, matrix)


def test_leaves_of_the_wrong_size_are_refused():
    weight, _ = random_packed(np.random.default_rng(0), 128, 128, j4.INT4)
    short = dataclasses.replace(weight, words=weight.words[:1])
    with pytest.raises(ValueError, match=r"words .* must be .*\(2, 16, 64\)"):
        run(np.ones((1, 128), np.float32), (short,))


@pytest.mark.parametrize(
    ("module", "name", "value", "reason"),
    [
        (processor, "host", processor.Processor("nehalem", frozenset({"sse4.2"})), "nehalem"),
        (ffi, "version", (0, 99), r"FFI version \(0.99\)"),
        (ffi, "version", (), "unreadable"),
    ],
)
def test_an_unknown_machine_falls_back_and_says_why(monkeypatch, module, name, value, reason):
    monkeypatch.setattr(module, name, lambda: value)
    weight, matrix = random_packed(np.random.default_rng(0), 77 + len(reason), 5, j4.INT4)
    x = np.ones((1, len(matrix)), np.float32)
    choice = j4.explain(x, weight)
    assert (choice.implementation, choice.fallback) == ("xla", True)
    with pytest.warns(j4.SlowPathWarning, match=reason):
        np.testing.assert_allclose(j4.matmul(x, weight), x @ matrix, atol=1e-5)
    with pytest.raises(ValueError, match=reason):
        j4.matmul(x, weight, implementation="cpu")


@pytest.mark.parametrize(
    ("rows", "dtype", "implementation"),
    [
        (1, "float32", "cpu"),
        (512, "float32", "xla"),
        (1, "bfloat16", "cpu"),
        (512, "float16", "cpu"),
    ],
)
def test_dense_weights_go_to_the_faster_product(rows, dtype, implementation):
    x, weight = (jax.ShapeDtypeStruct((n, 256), np.dtype(dtype)) for n in (rows, 256))
    choice = cpu.choose(x, (weight,), FLOAT32)
    assert (choice.implementation, choice.fallback) == (implementation, False)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to read jaxlib's header")
def test_struct_offsets_are_those_of_this_jaxlib():
    assert ffi.version() in ffi.KNOWN_VERSIONS
    checks = [
        f'_Static_assert(offsetof(struct XLA_FFI_{name.replace(".", ", ", 1)}) == {offset}, "");'
        for name, offset in ffi.OFFSETS.items()
    ]
    source = "\n".join(['#include "xla/ffi/api/c_api.h"', *checks])
    command = ["cc", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-x", "c", "-"]
    compiled = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
