"""What a QuantizedArray holds only for other tools: their levels, scale types and input order."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.ops.matmul.api import matmuls

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 72)).astype(np.float32)


def shuffled(fmt, scale_type):
    """A weight whose stored rows are in a random order, and its dense values."""
    stored = j4.quantize(RNG.normal(size=(72, 72)).astype(np.float32), fmt)
    stored = dataclasses.replace(stored, scales=stored.scales.astype(scale_type) * 1.001)
    order, dense = RNG.permutation(72).astype(np.int32), np.empty((72, 72), np.float32)
    dense[order] = stored.dequantize()
    return dataclasses.replace(stored, order=jnp.asarray(order)), dense


@pytest.mark.parametrize(
    ("fmt", "scale_type"),
    [
        (j4.Format(group_size=32), jnp.float16),
        (j4.Format("fp4", 8, table=RNG.permutation(np.linspace(-1, 1, 16))), jnp.float32),
    ],
)
def test_every_path_honours_the_order(fmt, scale_type, tmp_path):
    (weight, dense), (other, other_dense) = shuffled(fmt, scale_type), shuffled(fmt, scale_type)
    for layout in ("panels", "tiles", "lanes"):
        np.testing.assert_array_equal(weight.with_layout(layout).dequantize(), dense)
    np.testing.assert_array_equal(weight.take(jnp.array([70, 2])), dense.T[[70, 2]])
    j4.save({"w": weight}, tmp_path)
    np.testing.assert_array_equal(j4.load(tmp_path)["w"].dequantize(), dense)

    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), weight, other)
    lora = j4.LoraArray(weight, X.T, X, 0.01, compute_dtype=np.dtype("float32"))
    for found, wanted in [
        (j4.matmul(X, weight), X @ dense),
        (j4.matmul(X, weight, implementation="xla"), X @ dense),
        (j4.matmul(X, weight, transpose=True), X @ dense.T),
        (jax.grad(lambda x: (j4.matmul(x, weight) * X).sum())(X), X @ dense.T),
        (matmuls(X, [weight, other]), [X @ dense, X @ other_dense]),
        (j4.matmul(X, stack), [X @ dense, X @ other_dense]),
        (j4.matmul(X, lora), X @ (dense + 0.01 * X.T @ X)),
    ]:
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_table_gives_the_levels():
    fmt = j4.Format("nf4", table=[1, -1, 0.25, *[0] * 13])
    weight = j4.quantize(jnp.array([4.0, -3.0, 1.1, 0.2]), fmt)
    assert weight.dequantize().tolist() == [4, -4, 1, 0]
    assert j4.Format("nf4", table=j4.NF4.levels) == j4.Format("nf4")
    for grid, table in [("int4", [0] * 16), ("nf4", [0] * 15), ("fp4", [np.nan] * 16)]:
        with pytest.raises(ValueError, match="16 finite levels"):
            j4.Format(grid, table=table)


def test_wide_scales_count_in_the_bits():
    assert shuffled(j4.Format("nf4", 8), jnp.float32)[0].bits_per_weight == 4 + 32 / 8
