"""Rounding one array, against worked examples and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.special import ndtri

import jaxint4 as j4
from jaxint4.core.formats import packing

SYMMETRIC = j4.Format(symmetric=True)
PLAIN = [j4.INT4, SYMMETRIC, j4.Format("nf4"), j4.Format("fp4"), j4.Format("int8")]
DOUBLE = [j4.NF4, j4.Format(symmetric=True, double_quant="int8"), j4.Format(double_quant="fp8")]
every_format = pytest.mark.parametrize("fmt", PLAIN + DOUBLE, ids=str)
double_formats = pytest.mark.parametrize("fmt", DOUBLE, ids=str)


def normal(shape=(256, 64), sigma=0.02):
    return np.random.default_rng(0).normal(0, sigma, shape).astype(np.float32)


def round_trip(weight, fmt, **options):
    return np.asarray(j4.dequantize(j4.quantize(weight, fmt, **options)), np.float64)


def error(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def reference(matrix, fmt):
    """The documented arithmetic, one group at a time."""
    size, rows = fmt.group_size or len(matrix), []
    for group in np.split(np.asarray(matrix, np.float32), range(size, len(matrix), size)):
        low, high = np.minimum(group.min(0), 0), np.maximum(group.max(0), 0)
        top = {"int4": 15, "int8": 255}.get(fmt.grid, 0)
        asymmetric = top and not fmt.symmetric
        scale = (high - low) / top if asymmetric else np.abs(group).max(0) / (top // 2 or 1)
        scale = scale.astype(jnp.bfloat16).astype(np.float32)
        if asymmetric:
            zero = np.clip(np.round(-low / scale), 0, top)
            steps = np.clip(np.round(group / scale) + zero, 0, top) - zero
        elif top:
            steps = np.clip(np.round(group / scale), -(top // 2), top // 2)
        else:
            levels = np.float32(fmt.levels)
            steps = levels[np.abs((group / scale)[..., None] - levels).argmin(-1)]
        rows.append(steps * scale)
    return np.concatenate(rows)


@pytest.mark.parametrize(
    ("fifth", "codes"), [(0.02, [2, -1, 5, -4, 0, 2, -7, 3]), (1.6, [1, 0, 1, -1, 7, 0, -2, 1])]
)
def test_worked_examples(fifth, codes):
    weight = jnp.array([0.12, -0.05, 0.31, -0.22, fifth, 0.09, -0.40, 0.18])
    assert j4.quantize(weight, SYMMETRIC).codes().tolist() == codes


def test_an_outlier_channel_costs_more_in_larger_groups():
    weight = normal((4096, 4096))
    weight[:, 7] *= 25
    for size, expected in {32: 0.0847, 128: 0.1219, 1024: 0.2511, 4096: 0.4646}.items():
        restored = round_trip(weight, j4.Format(group_size=size), axes=1)
        assert error(restored, weight) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("fmt", "bits"),
    [
        (j4.Format(group_size=128, symmetric=True), 4.125),
        (j4.Format(group_size=128), 4.156),
        (j4.Format(group_size=16, symmetric=True), 5.0),
        (j4.Format(group_size=16, symmetric=True, double_quant="int8"), 4.508),
        (j4.NF4, 4.127),
    ],
)
def test_bits_reported_are_bits_held(fmt, bits):
    weight = jax.eval_shape(lambda: j4.quantize(jnp.ones((1024, 1024)), fmt))
    assert round(weight.bits_per_weight, 3) == bits
    assert round(8 * weight.nbytes / 1024**2, 3) == bits


def test_levels_follow_their_definitions():
    edge = 1 - (1 / 32 + 1 / 30) / 2
    quantiles = np.r_[-ndtri(np.linspace(edge, 0.5, 8)), ndtri(np.linspace(0.5, edge, 9))[1:]]
    np.testing.assert_allclose(j4.NF4.levels, quantiles / quantiles.max(), atol=1e-5)
    e2m1 = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float64)
    np.testing.assert_allclose(j4.Format("fp4").levels, e2m1 / 6)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    inputs=st.integers(1, 300),
    outputs=st.integers(1, 140),
    grid=st.sampled_from(["int4", "nf4", "fp4", "int8"]),
    size=st.none() | st.integers(1, 130),
    symmetric=st.booleans(),
    layout=st.sampled_from(["panels", "tiles"]),
)
def test_any_shape_and_format_matches_numpy(inputs, outputs, grid, size, symmetric, layout):
    fmt = j4.Format(grid, size, symmetric and grid.startswith("int"))
    weight = normal((inputs, outputs))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "default_layout", lambda: layout)
        restored = round_trip(weight, fmt)
    # A last-place difference in a division can tip a tie.
    assert (~np.isclose(restored, reference(weight, fmt), rtol=1e-6, atol=0)).mean() < 2e-3


def test_a_short_last_group_sees_only_real_values():
    weight = np.full((65, 3), 100, np.float32)
    weight[64] = 7 / 1024
    np.testing.assert_array_equal(round_trip(weight, SYMMETRIC)[64], weight[64])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, np.float64])
def test_every_float_type(dtype):
    weight = normal().astype(dtype)
    quantized = j4.quantize(weight)
    assert j4.dequantize(quantized).dtype == jnp.asarray(weight).dtype
    np.testing.assert_array_equal(quantized.codes(), j4.quantize(np.float32(weight)).codes())


@pytest.mark.parametrize(("shape", "axes"), [((2, 3, 70, 9), None), ((2, 130, 8200), -1)])
def test_a_stack_is_its_matrices(shape, axes):
    stack = normal(shape)
    last = (-1,) * (len(shape) - 2)
    np.testing.assert_array_equal(
        round_trip(stack, j4.NF4, axes=axes)[last], round_trip(stack[last], j4.NF4, axes=axes)
    )


def test_attention_projections_group_along_their_inputs():
    weight, fmt = normal((6, 4, 10)), j4.Format(group_size=4)
    for axes, matrix in {0: (6, 40), (0, 1): (24, 10)}.items():
        expected = reference(weight.reshape(matrix), fmt).reshape(weight.shape)
        np.testing.assert_allclose(round_trip(weight, fmt, axes=axes), expected, rtol=1e-6)


def test_jit_and_vmap_give_the_eager_result():
    stack = normal((2, 70, 9))
    eager = j4.quantize(stack, j4.NF4)
    traced = jax.jit(jax.vmap(lambda weight: j4.quantize(weight, j4.NF4)))(stack)
    jax.tree.map(np.testing.assert_array_equal, traced, eager)
    np.testing.assert_array_equal(stack, normal((2, 70, 9)))


@every_format
def test_empty_groups_stay_exact_and_spare_their_neighbours(fmt):
    weight = normal(sigma=0.005)
    before = round_trip(weight, fmt)
    weight[:64, 0] = 0
    after = round_trip(weight, fmt)
    assert not after[:64, 0].any()
    np.testing.assert_array_equal(after[:, 1:], before[:, 1:])
    assert not round_trip(0 * weight, fmt).any()


@every_format
def test_relative_error_does_not_depend_on_magnitude(fmt):
    usual = error(round_trip(normal(), fmt), normal())
    for sigma in (1e-32, 1e-20, 1e-6, 1e6, 5e37):
        weight = normal(sigma=sigma)
        assert error(round_trip(weight, fmt), weight) == pytest.approx(usual, rel=0.05)


@every_format
def test_a_faint_group_is_kept_beside_ordinary_ones(fmt):
    for factor in (1e-8, 1e-20, 1e-35):
        weight = normal()
        weight[:64, 0] *= factor
        restored = round_trip(weight, fmt)
        assert error(restored[:64, 0], weight[:64, 0]) < 0.2
        assert error(restored, weight) < 0.15


@double_formats
@pytest.mark.parametrize("outlier", [1.6, 20, 1e6])
def test_an_outlier_spares_its_neighbours_scales(fmt, outlier):
    weight = normal()
    plain = j4.Format(fmt.grid, fmt.group_size, fmt.symmetric)
    usual = error(round_trip(weight, plain)[:, 1:], weight[:, 1:])
    weight[0, 0] = outlier
    assert error(round_trip(weight, fmt)[:, 1:], weight[:, 1:]) < 1.03 * usual


def test_coarse_scales_do_not_clip_an_8_bit_grid():
    weight = normal()
    usual = error(round_trip(weight, j4.Format("int8")), weight)
    assert error(round_trip(weight, j4.Format("int8", double_quant="fp8")), weight) < 1.1 * usual


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_the_largest_numbers_stay_finite(dtype):
    weight = np.resize([1, -1, 0.3], (256, 64)) * float(jnp.finfo(dtype).max)
    assert error(round_trip(weight.astype(dtype), j4.INT4), weight) < 0.1


def test_subnormal_float16_is_kept():
    weight = normal(sigma=2e-6).astype(np.float16)
    assert error(round_trip(weight, j4.INT4), weight) < 0.1


@pytest.mark.parametrize(
    ("dtype", "value", "rows"),
    [
        (np.float32, 1e-36, np.s_[:]),
        (np.float32, 1e-40, np.s_[:64, 0]),
        (jnp.bfloat16, -1e-39, np.s_[:64, 0]),
        (np.float64, 1e-60, np.s_[:64, 0]),
    ],
)
def test_weights_too_small_are_refused(dtype, value, rows):
    weight = normal().astype(dtype)
    weight[rows] = value
    with pytest.raises(ValueError, match="too small"):
        j4.quantize(weight)


def test_float64_too_small_is_refused_in_64_bit_mode():
    with jax.enable_x64(), pytest.raises(ValueError, match="too small"):
        j4.quantize(jnp.full((8, 2), 1e-60))


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf, 1e300])
def test_one_non_finite_weight_is_refused(value):
    weight = np.float64(normal())  # large enough for XLA's float maximum to drop a NaN
    weight[100, 5] = value
    with pytest.raises(ValueError, match="NaN or infinite"):
        j4.quantize(weight)


@double_formats
def test_under_jit_a_group_without_a_scale_is_nan(fmt):
    traced = jax.jit(lambda weight: j4.dequantize(j4.quantize(weight, fmt)))
    for value in (np.nan, np.inf, 1e-40):
        weight = normal()
        weight[:64, 5] = 0
        weight[9, 5] = value
        restored = np.asarray(traced(weight))
        assert np.isnan(restored[:64, 5]).all()
        assert np.isfinite(restored).sum() == weight.size - 64


@pytest.mark.parametrize(("dtype", "axes"), [(jnp.bfloat16, 0), (jnp.float16, 1)])
def test_temporaries_do_not_grow_with_the_weight(dtype, axes):
    table = jax.ShapeDtypeStruct((49152, 2048), dtype)
    compiled = jax.jit(lambda weight: j4.quantize(weight, axes=axes)).lower(table).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 40e6


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: j4.quantize(jnp.ones((4, 4), int)), TypeError, "only floats"),
        (lambda: j4.quantize(jnp.ones((0, 4))), ValueError, "no inputs"),
        (lambda: j4.quantize(jnp.ones(())), ValueError, "no inputs"),
        (lambda: j4.quantize(jnp.ones(4), "nf4"), TypeError, "jaxint4.Format"),
        (lambda: j4.quantize(jnp.ones(4), axes=2), ValueError, "out of bounds"),
        (lambda: j4.quantize(jnp.ones(4), axes=()), ValueError, "contracted axis"),
        (lambda: j4.Format("int3"), ValueError, "grid must be"),
        (lambda: j4.Format(group_size=-1), ValueError, "None gives"),
        (lambda: j4.Format(group_size=64.0), TypeError, "integer"),
        (lambda: j4.Format("nf4", symmetric=True), ValueError, "integer grids"),
        (lambda: j4.Format(double_quant=True), ValueError, "double_quant"),
    ],
)
def test_bad_input_names_its_cause(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
