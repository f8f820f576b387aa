"""The CPU kernel against NumPy, on each instruction set that this machine can run."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.ops.cpu import ffi, processor
from jaxint4.ops.matmul import cpu, dispatch
from jaxint4.ops.matmul.product import Product
from tests.ops.cpu_cases import (
    HOST,
    REMOVED,
    TYPES,
    assert_right,
    random_case,
    random_packed,
    without,
)

FLOAT32 = Product(False, np.dtype("float32"))

pytestmark = pytest.mark.skipif(not HOST.is_supported, reason="needs Linux on x86-64 with AVX2")


@pytest.fixture(params=REMOVED)
def instruction_set(request, monkeypatch):
    chosen = without(request.param)
    if request.param != "host" and chosen == HOST:
        pytest.skip("the same as the host's")
    monkeypatch.setattr(processor, "host", lambda: chosen)
    return list(REMOVED).index(request.param)


def run(x, weights, product=FLOAT32):
    return np.asarray(jax.jit(lambda x, ws: cpu.multiply(x, ws, product))(x, weights))


@pytest.mark.parametrize("seed", range(10))
def test_random_products_match_numpy(instruction_set, seed, monkeypatch):
    monkeypatch.setenv("JAXINT4_NUM_THREADS", str(1 + seed % 3))
    x, weights, product, matrix = random_case(np.random.default_rng([instruction_set, seed]))
    assert_right(run(x, weights, product), x, weights, product, matrix)


def test_guard_pages_many_threads_and_a_fork():
    command = [sys.executable, "-m", "tests.ops.cpu_fuzz", "0", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=400)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr


@pytest.mark.filterwarnings("ignore::jaxint4.SlowPathWarning")
@pytest.mark.parametrize("seed", range(8))
def test_random_products_without_avx2(seed, monkeypatch):
    monkeypatch.setattr(processor, "host", lambda: processor.Processor("core2", frozenset()))
    x, weights, product, matrix = random_case(np.random.default_rng(seed))
    multiply = jax.jit(lambda x, ws: dispatch.multiply(x, ws, product, "cpu", None))
    assert_right(multiply(x, weights), x, weights, product, matrix)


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
    rounding = Product(False, FLOAT32.out_dtype, "int8")
    for fmt in (j4.Format(group_size=128), j4.Format("int8", 128)):
        weight, _ = random_packed(np.random.default_rng(0), 256, 64, fmt)
        leaves = np.full_like(weight.words, 2**32 - 1), np.ones_like(weight.scales)
        weight = dataclasses.replace(weight, words=leaves[0], scales=leaves[1])
        weight = dataclasses.replace(weight, zeros=np.zeros_like(weight.zeros))
        x = np.full((1, 256), -0x3F808080, np.float32)
        for result in run(x, (weight,)), run(x, (weight,), rounding):
            np.testing.assert_allclose(result, x.sum() * (2**fmt.bits - 1), 1e-5)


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


@pytest.mark.parametrize("rows", [1, 4, 24])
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
