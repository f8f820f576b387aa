"""`matmul` under every transformation, against NumPy on the dequantized weight."""

import functools
import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.core import slow
from jaxint4.ops.matmul import dispatch, xla
from jaxint4.ops.matmul.api import matmuls
from jaxint4.ops.matmul.product import Product

pytestmark = pytest.mark.filterwarnings("ignore::jaxint4.SlowPathWarning")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@functools.cache
def weights(*shape, fmt=j4.INT4, axes=None):
    quantized = j4.quantize(normal(*shape), fmt, axes=axes)
    return quantized, np.asarray(j4.dequantize(quantized), np.float64)


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    atol = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=0, atol=atol)


@pytest.fixture(params=["xla", None], ids=["xla", "best"])
def matmul(request):
    return functools.partial(j4.matmul, implementation=request.param)


@pytest.mark.parametrize(
    ("fmt", "layout"),
    [
        (j4.Format(group_size=128), "panels"),
        (j4.NF4, "tiles"),
        (j4.Format("fp4", 7, double_quant="fp8"), "panels"),
        (j4.Format("int8", None, symmetric=True), "panels"),
    ],
    ids=str,
)
def test_an_awkward_shape_in_both_directions(matmul, fmt, layout):
    weight, dense = weights(200, 37, fmt=fmt)
    weight, x, y = weight.with_layout(layout), normal(3, 200), normal(3, 37)
    assert_close(matmul(x, weight), x @ dense)
    assert_close(matmul(y, weight, transpose=True), y @ dense.T)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_path_for_accelerators(transposed):
    weight, dense = weights(96, 80)
    dense = dense.T if transposed else dense
    x, product = normal(3, len(dense)), Product(transposed, np.dtype("float32"))
    assert_close(
        jax.jit(lambda w: xla.multiply(x, (w,), product, by_panel=False))(weight), x @ dense
    )


@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [
        ((96,), (96, 80)),
        ((2, 3, 96), (96, 80)),
        ((0, 96), (96, 80)),
        ((3, 96), (96,)),
        ((96,), (2, 96, 96)),
        ((3, 96), (2, 96, 96)),
        ((4, 2, 3, 96), (2, 96, 96)),
        ((2, 3, 96), (1, 96, 96)),
    ],
)
def test_shapes_broadcast_as_in_numpy(x_shape, weight_shape):
    x, (weight, dense) = normal(*x_shape), weights(*weight_shape)
    assert_close(j4.matmul(x, weight), x @ dense)
    assert_close(j4.matmul(x, np.float32(dense)), x @ dense)
    assert j4.explain(x, weight).reason
    assert j4.explain(x, np.float32(dense)).reason


def test_a_table_serves_as_a_tied_head(matmul):
    table, dense = weights(80, 96, axes=1)
    assert_close(matmul(normal(3, 96), table, transpose=True), normal(3, 96) @ dense.T)
    assert_close(matmul(normal(3, 80), table), normal(3, 80) @ dense)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_result_has_the_type_of_x(matmul, dtype):
    x, (weight, dense) = normal(3, 96).astype(dtype), weights(96, 80)
    result = matmul(x, weight)
    assert result.dtype == dtype
    assert_close(result, np.float64(x) @ dense, 1e-2)
    assert matmul(x, weight, out_dtype=jnp.float32).dtype == jnp.float32


def test_float16_is_summed_in_float32(matmul):
    weight = j4.quantize(jnp.full((128, 1), 0.01, jnp.float16))
    assert_close(matmul(jnp.full(128, 2000, jnp.float16), weight), np.array([2560]), 1e-2)


@pytest.mark.parametrize("factor", [0, 1e-30, 1e-6, 1e30])
def test_any_magnitude_and_its_gradient(matmul, factor):
    weight, x = j4.quantize(normal(96, 80) * np.float32(factor)), normal(3, 96)
    dense = np.asarray(j4.dequantize(weight), np.float64)
    result, pull_back = jax.vjp(lambda x: matmul(x, weight), x)
    assert_close(result, x @ dense)
    assert_close(pull_back(normal(3, 80))[0], normal(3, 80) @ dense.T)


def test_a_nan_activation_reaches_only_its_row(matmul):
    x = normal(3, 96)
    x[1, 5] = np.nan
    assert np.isnan(matmul(x, weights(96, 80)[0])).mean(1).tolist() == [0, 1, 0]


def test_debugging_modes(matmul):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        x, (weight, dense) = normal(3, 24).astype(jnp.bfloat16), weights(24, 5)
        assert_close(matmul(x, weight), np.float64(x) @ dense, 1e-2)
    with jax.disable_jit():
        assert_close(matmul(x, weight), np.float64(x) @ dense, 1e-2)


def test_vmap_over_nothing(matmul):
    assert jax.vmap(matmul, (0, None))(normal(0, 96), weights(96, 80)[0]).shape == (0, 80)


def test_first_and_second_derivatives(matmul):
    x, (weight, dense) = normal(96), weights(96, 80)
    assert_close(jax.jit(jax.jacfwd(matmul))(x, weight), dense.T)
    hessian = jax.hessian(lambda x: jnp.square(matmul(x, weight)).sum() / 2)
    assert_close(jax.jit(hessian)(x), dense @ dense.T)


def test_gradients_in_dense_weights_and_scales():
    x, (weight, dense) = normal(3, 96), weights(96, 80)
    gradient = jax.jit(jax.grad(lambda w: j4.matmul(x, w).sum(), allow_int=True))
    assert_close(gradient(np.float32(dense)), np.outer(x.sum(0), np.ones(80)))
    # The product is linear in the scales.
    total = np.vdot(np.float64(gradient(weight).scales), np.float64(weight.scales))
    assert total == pytest.approx((x @ dense).sum(), rel=0.05)


@pytest.mark.parametrize("axes", [(1, None), (None, 0), (0, 0)])
def test_vmap(matmul, axes):
    x = normal(3, 96) if axes[0] is None else normal(2, 2, 96)
    weight, dense = weights(96, 80) if axes[1] is None else weights(2, 96, 96)
    expected = (x.swapaxes(0, 1) if axes[0] == 1 else x) @ dense
    assert_close(jax.vmap(matmul, axes)(x, weight), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_scan_saves_only_packed_weights(matmul, wrap):
    x, (stack, dense) = normal(3, 96), weights(2, 96, 96)
    layer = wrap(lambda x, weight: (matmul(x, weight), None))
    result, pull_back = jax.vjp(lambda x: jax.lax.scan(layer, x, stack)[0], x)
    assert_close(result, x @ dense[0] @ dense[1])
    assert_close(pull_back(x)[0], x @ dense[1].T @ dense[0].T)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pull_back)) <= stack.nbytes + 3 * x.nbytes


def test_xla_never_holds_more_than_one_layer_dense():
    def loss(x, layers):
        for weight in layers:
            x = jnp.tanh(j4.matmul(x, weight, implementation="xla"))
        return x.sum()

    layers = [jax.eval_shape(lambda: j4.quantize(jnp.ones((1024, 1024))))] * 4
    compiled = jax.jit(jax.grad(loss)).lower(jnp.ones((4, 1024)), layers).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024 * 1024 * 4


SHARDED = """
import jax, numpy as np, jaxint4 as j4
from jax import P

rng = np.random.default_rng(0)
x, weight = np.float32(rng.normal(size=(4, 128))), j4.quantize(rng.normal(size=(128, 128)))
dense = np.asarray(j4.dequantize(weight))
halves = j4.quantize(np.stack(np.split(dense, 2, axis=1)))

def check(fn, x, weight, dense):
    result, pull_back = jax.vjp(jax.jit(lambda x: fn(x, weight)), x)
    np.testing.assert_allclose(result, np.asarray(x) @ dense, atol=1e-2)
    np.testing.assert_allclose(pull_back(result)[0], np.asarray(result) @ dense.T, atol=0.5)

def by_columns(x, half):
    return j4.matmul(x, jax.tree.map(lambda leaf: leaf[0], half))

mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
by_rows = jax.shard_map(j4.matmul, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
check(by_rows, x, weight, dense)
check(
    jax.shard_map(by_columns, mesh=mesh, in_specs=(P(), P("d")), out_specs=P(None, "d")),
    x, halves, np.hstack(np.asarray(j4.dequantize(halves))),
)
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,))):
        for spec in (P("d"), P(None, "d")):
            check(j4.matmul, jax.device_put(x, spec), weight, dense)
"""


def test_two_devices():
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run([sys.executable, "-c", SHARDED], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("fmt", [j4.INT4, j4.NF4], ids=["alike", "mixed"])
def test_several_weights_at_once(fmt):
    x, (several, dense) = normal(3, 96), zip(weights(96, 80), weights(96, 37, fmt=fmt), strict=True)
    results, pull_back = jax.vjp(lambda x: matmuls(x, several), x)
    for result, matrix in zip(results, dense, strict=True):
        assert_close(result, x @ matrix)
    assert_close(pull_back(results)[0], sum(x @ matrix @ matrix.T for matrix in dense))


def test_a_slow_path_is_visible_warns_once_and_can_raise(monkeypatch):
    monkeypatch.setattr(dispatch, "KERNELS", ())
    monkeypatch.setattr(slow, "_warned", set())
    weight = weights(11, 5)[0]
    choice = j4.explain(jax.ShapeDtypeStruct((1, 11), jnp.float32), weight)
    assert (choice.implementation, choice.fallback) == ("xla", True)
    with pytest.warns(j4.SlowPathWarning, match=choice.reason) as seen:
        j4.matmul(normal(1, 11), weight)
        j4.matmul(normal(2, 11), weight)
    assert len(seen) == 1
    with warnings.catch_warnings(action="error"), pytest.raises(j4.SlowPathWarning):
        j4.matmul(normal(3, 11), weight)


def test_a_kernel_for_another_device_is_refused():
    other = "gpu" if jax.default_backend() == "cpu" else "cpu"
    with pytest.raises(ValueError, match="cannot run on"):
        j4.matmul(normal(3, 96), weights(96, 80)[0], implementation=other)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x, w: j4.matmul(x[:, :95], w), ValueError, r"\(3, 95\) by a weight .*\(96, 80\)"),
        (lambda x, w: j4.matmul(x, w, transpose=True), ValueError, "transpose of"),
        (lambda x, w: j4.matmul(w, x), TypeError, "takes an array, then"),
        (lambda x, w: j4.matmul(x, {"kernel": w}), TypeError, "dict"),
        (lambda x, w: j4.matmul(x.astype(int), w), TypeError, "x has type int"),
        (lambda x, w: j4.matmul(x, w, out_dtype=jnp.int8), TypeError, "result has type int8"),
        (lambda x, w: j4.matmul(x, 1j * x.T), TypeError, "weight has type complex"),
        (lambda x, w: j4.matmul(x, w, implementation="fast"), ValueError, "must be one of"),
        (lambda x, w: j4.matmul(x, weights(2, 96, 4, axes=0)[0]), ValueError, "needs a matrix"),
        (lambda x, w: j4.matmul(x, jax.vmap(j4.quantize)(x.T)), ValueError, "needs a matrix"),
    ],
)
def test_bad_input_names_its_cause(call, kind, message):
    with pytest.raises(kind, match=message):
        call(normal(3, 96), weights(96, 80)[0])
