"""What a QuantizedArray can do once it is made."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4

TABLE = np.random.default_rng(0).normal(0, 0.02, (150, 300)).astype(np.float32)


@pytest.mark.parametrize(
    "fmt", [j4.INT4, j4.NF4, j4.Format("int8", 20, double_quant="fp8")], ids=str
)
def test_layouts_and_lookups_hold_the_same_values(fmt):
    panels = j4.quantize(TABLE, fmt, axes=1).with_layout("panels")
    tiles = panels.with_layout("tiles")
    dense, rows = np.asarray(j4.dequantize(panels)), np.array([[0, 149, 64], [63, -1, 0]])
    np.testing.assert_array_equal(j4.dequantize(tiles), dense)
    for table in (panels, tiles):
        np.testing.assert_array_equal(table.take(rows), dense[rows])
    jax.tree.map(np.testing.assert_array_equal, tiles.with_layout("panels"), panels)


def test_take_gives_nan_out_of_range():
    table = j4.quantize(TABLE, axes=1)
    assert np.isnan(table.take(np.array([150, 10**6, -151]))).all()
    assert table.take(np.zeros((2, 0), int)).shape == (2, 0, 300)


@pytest.mark.parametrize("layout", ["panels", "tiles"])
def test_take_decodes_only_its_channels(layout):
    table = jax.eval_shape(
        lambda: j4.quantize(jnp.ones((4096, 2048)), j4.NF4, axes=1).with_layout(layout)
    )
    compiled = jax.jit(j4.QuantizedArray.take).lower(table, jnp.arange(512)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 512 * 2048 * 4


def test_code_minus_eight_is_read():
    weight = j4.quantize(jnp.full((8, 1), 7.0), j4.Format(symmetric=True))
    weight = dataclasses.replace(weight, words=0 * weight.words)
    assert weight.codes().ravel().tolist() == [-8] * 8
    assert j4.dequantize(weight).ravel().tolist() == [-8] * 8


def test_float_code_runs_but_warns():
    weight, x = j4.quantize(TABLE), jnp.ones(150)
    j4.core.slow._warned.clear()
    with pytest.warns(j4.SlowPathWarning, match="jaxint4.fuse"):
        np.testing.assert_array_equal(x @ weight, x @ j4.dequantize(weight))


def test_numpy_gets_the_dense_values():
    weight = j4.quantize(TABLE)
    j4.core.slow._warned.clear()
    with pytest.warns(j4.SlowPathWarning):
        np.testing.assert_array_equal(np.asarray(weight), j4.dequantize(weight))


def test_casting_the_packed_arrays_is_refused():
    weight = jax.tree.map(lambda x: x.astype(jnp.bfloat16), j4.quantize(TABLE, j4.NF4, axes=1))
    with pytest.raises(TypeError, match="were cast"):
        j4.dequantize(weight)
    with pytest.raises(TypeError, match="were cast"):
        j4.matmul(jnp.ones(150), weight)


def test_bad_input_names_its_cause():
    table = j4.quantize(TABLE, axes=1)
    with pytest.raises(TypeError, match="integer channels"):
        table.take(jnp.ones(2))
    with pytest.raises(ValueError, match="stack"):
        jax.tree.map(lambda leaf: leaf[None], table).take(jnp.arange(2))
    with pytest.raises(ValueError, match="layout must be"):
        table.with_layout("rows")


@pytest.mark.parametrize("double_quant", ["int8", "fp8"])
def test_an_optimizer_over_all_float_leaves_cannot_reach_packed_integers(double_quant):
    """Equinox trains every float leaf, and AdamW decays those whose gradient is zero."""
    weight = j4.quantize(TABLE, j4.Format("nf4", double_quant=double_quant))
    decayed = jax.tree.map(lambda x: 0.999 * x if x.dtype.kind == "f" else x, weight)
    np.testing.assert_array_equal(j4.dequantize(decayed), j4.dequantize(weight))


@pytest.mark.parametrize("factor", [1e-3, 6, 127])
def test_a_table_rounds_alike_at_any_magnitude(factor):
    def error(fmt):
        weight = j4.quantize(TABLE, fmt)
        np.testing.assert_allclose(
            j4.matmul(TABLE.T[:2], weight), TABLE.T[:2] @ j4.dequantize(weight), atol=1e-5
        )
        return np.linalg.norm(j4.dequantize(weight) - TABLE)

    usual = j4.Format("fp4", 32)
    scaled = j4.Format("fp4", 32, table=[factor * level for level in usual.levels])
    assert error(scaled) == pytest.approx(error(usual), rel=0.01)


def test_a_lopsided_table_spans_both_ends_of_a_group():
    fmt = j4.Format("nf4", table=range(-12, 4))
    weights = np.float32([[-24, 1], [2, 1.5]])
    assert j4.dequantize(j4.quantize(weights, fmt)).tolist() == weights.tolist()
