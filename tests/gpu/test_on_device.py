"""The GPU kernels on a real GPU, beside NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.ops.attention import cudnn, xla
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.rope import NO_ROPE
from jaxint4.ops.matmul import gpu
from jaxint4.ops.matmul.api import matmuls
from tests.gpu import attention_cases
from tests.gpu.cases import CASES, FORMATS, Case

pytestmark = [
    pytest.mark.skipif(gpu.device.local_gpu() is None, reason="run by benchmarks/gpu, on a GPU"),
    pytest.mark.filterwarnings("error::jaxint4.SlowPathWarning"),
]


def random_case(seed):
    rng = np.random.default_rng(seed)
    rows, inputs, outputs = (int(2 ** rng.uniform(*span)) for span in ((0, 10), (5, 13), (5, 12)))
    dtype = str(rng.choice(["bfloat16", "bfloat16", "float16", "float32"]))
    return Case(FORMATS[seed % len(FORMATS)], rows, inputs, (outputs,), None, seed % 3 == 0, dtype)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_tiling(case):
    target = gpu.device.current_target()
    if (case.sm >= 90) != target.has_tma or case.sm != target.sm:
        case = case._replace(tiling=None)
    x, weights = case.operands()
    plan = case.plan(x, weights, target)
    result = jax.jit(functools.partial(gpu.run, product=case.product(), plan=plan))(x, weights)
    case.check(result, x, weights)


@pytest.mark.parametrize("case", [random_case(seed) for seed in range(24)], ids=str)
def test_any_shape_is_right_and_repeatable(case):
    x, weights = case.operands()
    first, *others = (
        j4.matmul(x, weights[0], transpose=case.transposed, implementation="gpu") for _ in range(20)
    )
    case.check(first, x, weights)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("rows", [8, 100, 3000])
@pytest.mark.parametrize("transposed", [False, True])
def test_experts(rows, transposed):
    sizes = np.random.default_rng(0).multinomial(rows, np.arange(16) / 120)
    case = Case(j4.INT4, rows, 768, (1024,), None, transposed, sizes=tuple(sizes))
    x, weights = case.operands()
    found = j4.ragged_matmul(x, weights[0].stack, sizes, transpose=transposed, implementation="gpu")
    case.check(found, x, weights)


def test_several_weights_and_their_gradient():
    case = Case(j4.NF4, 7, 1024, (1024, 256, 256))
    x, weights = case.operands()
    assert j4.explain(x, weights[0]).implementation == "gpu"
    result, pull_back = jax.vjp(lambda x: jnp.hstack(matmuls(x, weights)), x)
    case.check(result, x, weights)
    case._replace(transposed=True).check(pull_back(result)[0], result, weights)


def test_overlapped_launches_wait_for_activations_and_weights():
    """Each product starts before the kernel that writes its x, or slices its weight, has ended."""
    rng = np.random.default_rng(0)
    stack = j4.quantize(rng.normal(0, 2048**-0.5, (12, 2048, 2048)).astype(np.float32))
    x = jnp.asarray(rng.normal(size=(1, 2048)), jnp.bfloat16)

    def layer(x, weight):
        return j4.matmul(j4.matmul(x, weight), weight), None

    expected = x
    for i in range(12):
        weight = jax.tree.map(lambda leaf, i=i: leaf[i], stack)
        for _ in range(2):
            expected = j4.matmul(expected, weight).block_until_ready()
    chained = jax.jit(lambda x, stack: jax.lax.scan(layer, x, stack, unroll=True)[0])
    assert all(np.array_equal(chained(x, stack), expected) for _ in range(50))


@pytest.mark.skipif(not gpu.device.current_target().has_wgmma, reason="needs Hopper")
@pytest.mark.parametrize("case", attention_cases.CASES, ids=str)
def test_attention(case):
    case.check()


@pytest.mark.parametrize(
    ("time", "dim", "window", "is_packed"),
    [(1, 64, None, False), (333, 64, None, True), (700, 128, 100, True), (2048, 256, 512, False)],
)
def test_flash_attention_and_its_gradients(time, dim, window, is_packed):
    config, rng = Attention(8, 2, dim, dim**-0.5, NO_ROPE, window), np.random.default_rng(0)
    q, k, v, pull = (rng.normal(size=(2, time, n, dim)).astype(jnp.bfloat16) for n in (8, 2, 2, 8))
    segments = np.sort(rng.integers(4, size=(2, time))) if is_packed else None
    assert cudnn.choose(q, segments, config).implementation == "gpu"

    def results(attend, dtype):
        operands = (jnp.asarray(a, dtype) for a in (q, k, v))
        mixed, back = jax.vjp(lambda *a: attend(*a, segments, config), *operands)
        return mixed, *back(pull.reshape(mixed.shape).astype(dtype))

    run = jax.jit(results, static_argnums=(0, 1))
    for ours, wanted in zip(run(cudnn.attend, "bfloat16"), run(xla.attend, "float32"), strict=True):
        np.testing.assert_allclose(np.float32(ours), wanted, atol=0.06, rtol=0.03)
