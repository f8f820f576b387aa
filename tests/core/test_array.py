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
    def narrow(leaf):
        return leaf.astype(jnp.bfloat16) if leaf.dtype == jnp.float32 else leaf

    weight = jax.tree.map(narrow, j4.quantize(TABLE, j4.NF4, axes=1))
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
