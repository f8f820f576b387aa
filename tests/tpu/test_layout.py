"""The TPU's layout, on whatever device is at hand."""

import jax
import numpy as np
import pytest

import jaxint4 as j4
from benchmarks.tpu import abstract
from jaxint4.core.formats import packing

TABLE = np.random.default_rng(0).normal(size=(150, 330)).astype(np.float32)


@pytest.mark.parametrize(
    "fmt", [j4.Format("int4", 32, double_quant="fp8"), j4.Format("int8", None)]
)
def test_it_holds_the_same_weight_with_no_half_empty_lanes(fmt, monkeypatch):
    panels = j4.quantize(TABLE, fmt, axes=1).with_layout("panels")
    monkeypatch.setattr(packing, "default_layout", lambda: "lanes")
    lanes = j4.quantize(TABLE, fmt, axes=1)
    described = jax.tree.leaves(abstract.weight(330, 150, fmt))
    assert [(a.shape, a.dtype) for a in jax.tree.leaves(lanes)] == [
        (a.shape, a.dtype) for a in described
    ]
    assert lanes.words.shape[-1] == lanes.scales.shape[-1] == lanes.zeros.shape[-1] == 128

    dense, rows = np.asarray(j4.dequantize(panels)), np.array([0, 70, 149, -1])
    np.testing.assert_array_equal(j4.dequantize(lanes), dense)
    np.testing.assert_array_equal(lanes.take(rows), dense[rows])
    jax.tree.map(np.testing.assert_array_equal, lanes.with_layout("panels"), panels)
    with jax.default_matmul_precision("highest"):
        product = j4.matmul(TABLE[:2], lanes, transpose=True, implementation="xla")
    np.testing.assert_allclose(product, TABLE[:2] @ dense.T, atol=1e-3)
