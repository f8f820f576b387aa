"""Weights that are stored in another basis, or whose products round their inputs."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxint4 as j4
from jaxint4.core.formats.rotation import hadamard, rotate
from jaxint4.core.trees.activations import with_activations
from jaxint4.ops.matmul.api import matmuls

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(200, 37)).astype(np.float32)
X = RANDOM.normal(size=(5, 200)).astype(np.float32)
ROTATION = scipy.linalg.block_diag(*[hadamard(64)] * 3, hadamard(8))
ROTATED = j4.Format(rotation=64)


def close(found, wanted, tolerance=1e-4):
    np.testing.assert_allclose(found, wanted, atol=tolerance * np.abs(wanted).max())


@pytest.fixture(scope="module")
def turned():
    """A weight with every change of basis, and its dense value worked out by hand."""
    stored = j4.quantize(WEIGHT)
    order, factors = RANDOM.permutation(200), np.float32(RANDOM.uniform(0.3, 3, 200))
    weight = dataclasses.replace(
        stored, format=ROTATED, order=jnp.asarray(order), smoothing=jnp.asarray(factors)
    )
    return weight, factors[:, None] * ROTATION @ np.eye(200)[:, order] @ j4.dequantize(stored)


def test_the_matrix_is_sylvesters_with_signs_that_spread_an_offset():
    signs = [1, 1, 1, -1, 1, 1, -1, 1, 1, 1, 1, -1, -1, -1, 1, -1]  # OEIS A020985
    np.testing.assert_array_equal(4 * hadamard(16), np.diag(signs) @ scipy.linalg.hadamard(16))
    np.testing.assert_array_equal(np.abs(np.ones(64) @ hadamard(64)), 1)
    close(rotate(jnp.asarray(X), 64, -1), X @ ROTATION)
    close(rotate(jnp.asarray(WEIGHT), 64, 0, inverse=True), ROTATION @ WEIGHT)


def test_a_rotated_weight_comes_back_in_its_own_basis():
    spiked = jnp.asarray(WEIGHT, jnp.bfloat16).at[7].multiply(25)
    plain, rotated = j4.quantize(spiked), j4.quantize(spiked, ROTATED)
    assert rotated.dtype == jnp.bfloat16 and rotated.nbytes == plain.nbytes
    errors = [np.linalg.norm(np.float32(j4.dequantize(w) - spiked)) for w in (plain, rotated)]
    assert errors[1] < 0.8 * errors[0]
    by_hand = j4.quantize(np.float32(ROTATION.T @ np.float32(spiked)))
    assert np.mean(rotated.codes() != by_hand.codes()) < 0.002


@pytest.mark.parametrize("layout", ["panels", "lanes"])
def test_every_use_sees_the_same_weight(turned, layout):
    weight, dense = turned[0].with_layout(layout), turned[1]
    close(j4.dequantize(weight), dense)
    close(weight.take(jnp.array([3, -1])), dense[:, [3, -1]].T)
    options = {"implementation": None if layout == "panels" else "xla"}
    close(j4.matmul(X, weight, **options), X @ dense)
    close(j4.matmul(X[:, :37], weight, transpose=True, **options), X[:, :37] @ dense.T)
    close(jax.grad(lambda x: j4.matmul(x, weight, **options).sum())(X)[0], dense.sum(1))


def test_stacks_and_shared_launches(turned):
    weight, dense = turned
    other = dataclasses.replace(weight, order=None, smoothing=1 / weight.smoothing)
    alike = [j4.quantize(WEIGHT, ROTATED), j4.quantize(-WEIGHT[:, :8], ROTATED)]
    for weights in (alike, [alike[0], other]):
        for found, one in zip(matmuls(X, weights), weights, strict=True):
            close(found, X @ j4.dequantize(one))
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), weight)
    close(j4.matmul(X, stack)[1], X @ dense)
    assert j4.explain(X, stack) == j4.explain(X, stack.stored)


def test_float16_inputs_do_not_overflow_when_rotated():
    x = np.float16(30000 * np.sign(hadamard(64)[:, :1].T))  # it all lands in one coordinate
    weight = j4.quantize(WEIGHT[:64] / 100, ROTATED)
    close(j4.matmul(x, weight), np.float32(x) @ j4.dequantize(weight), 2e-3)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_weight_carries_the_precision_of_its_inputs(kind):
    plain = j4.quantize(WEIGHT)
    weight = with_activations(plain, kind)
    assert weight.words is plain.words and with_activations(weight, None).format == j4.INT4
    wanted = j4.matmul(X, plain, activations=kind)
    assert not np.allclose(wanted, j4.matmul(X, plain), atol=1e-3)
    np.testing.assert_array_equal(j4.matmul(X, weight), wanted)
    np.testing.assert_array_equal(j4.matmul(X, with_activations(j4.add_lora(plain), kind)), wanted)
    close(j4.matmul(X[:, :37], weight, transpose=True), X[:, :37] @ j4.dequantize(plain).T)


def test_rotation_saves_four_bit_inputs_from_an_outlier():
    x = X * np.where(np.arange(200) % 64 == 7, 20, 1).astype(np.float32)

    def error(fmt):
        weight = with_activations(j4.quantize(WEIGHT, fmt), "int4")
        return np.linalg.norm(j4.matmul(x, weight) - x @ j4.dequantize(weight))

    assert error(ROTATED) < 0.5 * error(j4.INT4)


def test_the_switch_leaves_tables_and_skipped_layers():
    layers = {"up": {"kernel": WEIGHT}, "down": {"kernel": WEIGHT}, "embedding": WEIGHT}
    tree = j4.quantize(layers, include="embedding")

    def kinds(**options):
        switched = with_activations(tree, "int8", **options)
        leaves = jax.tree.leaves(switched, lambda x: isinstance(x, j4.QuantizedArray))
        return [leaf.format.activations for leaf in leaves]

    assert kinds(skip="down") == [None, None, "int8"] and kinds(include="embedding") == ["int8"] * 3
    with pytest.raises(ValueError, match="Quantize first"):
        with_activations(layers, "int8")
    with pytest.raises(ValueError, match="activations must be"):
        with_activations(tree, "fp8")
    for block in (True, 0, 48, "64"):
        with pytest.raises(ValueError, match="power of two"):
            j4.Format(rotation=block)


ON_TWO_DEVICES = """
import dataclasses, jax, numpy as np, jaxint4 as j4
random, mesh = np.random.default_rng(0), j4.make_mesh(model=2)
dense, x = (np.float32(random.normal(size=shape)) for shape in ((512, 64), (4, 512)))
fmt, factors = j4.Format(activations="int8", rotation=512), np.float32(random.uniform(1, 3, 512))
alone = dataclasses.replace(j4.quantize(dense, fmt), smoothing=jax.numpy.asarray(factors))
placed = j4.shard({"o_proj": alone}, mesh)["o_proj"]
made_there = j4.quantize(j4.shard({"o_proj": dense}, mesh)["o_proj"], fmt)
assert placed.split.inputs == made_there.split.inputs == ("model",)
assert np.mean(made_there.codes() != alone.codes()) < 1e-3
np.testing.assert_allclose(j4.matmul(x, placed), j4.matmul(x, alone), atol=0.1)
"""


def test_a_block_of_the_rotation_can_span_devices():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], cwd=root, env=environment, check=True)
