import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxint4 as j4
from jaxint4.core.trees.fake import fake_quantize

RANDOM = np.random.default_rng(0)


def weights(*shape):
    """Columns of many sizes, one of them zero."""
    sizes = np.append(0, np.exp(RANDOM.normal(-4, 2, shape[-1] - 1)))
    return np.float32(RANDOM.standard_t(4, shape) * sizes)


@pytest.mark.parametrize(
    ("fmt", "dtype", "shape", "axes"),
    [
        (j4.INT4, "float32", (328, 137), None),
        (j4.NF4, "bfloat16", (328, 137), None),
        (j4.Format("fp4", 16, double_quant="fp8"), "float16", (70, 100), -1),
        (j4.Format("int8", None, symmetric=True), "float32", (2, 40, 64), None),
        (j4.Format(group_size=32, symmetric=True, rotation=64), "float32", (9, 8, 70), (0, 1)),
    ],
)
def test_it_is_quantize_and_dequantize_to_the_bit(fmt, dtype, shape, axes):
    weight = jnp.asarray(weights(*shape), dtype)
    wanted = j4.dequantize(j4.quantize(weight, fmt, axes=axes))
    found, pull = jax.vjp(jax.jit(lambda w: fake_quantize(w, fmt, axes=axes)), weight)
    np.testing.assert_array_equal(found, wanted, strict=True)
    np.testing.assert_array_equal(pull(weight)[0], weight, strict=True)


def test_a_tree_is_selected_as_by_quantize():
    layer = {"kernel": weights(328, 137), "bias": weights(137)}
    tree = {"up": layer, "head": layer}
    wanted = j4.dequantize(j4.quantize(tree, skip="head"))
    assert jax.tree.all(jax.tree.map(np.array_equal, fake_quantize(tree, skip="head"), wanted))
    with pytest.raises(ValueError, match="up/kernel holds NaN"):
        fake_quantize({"up": {"kernel": layer["kernel"] * np.nan}})


def test_an_nnx_model_stays_trainable():
    model, x = nnx.Linear(8, 3, rngs=nnx.Rngs(0)), weights(4, 8)
    gradients = nnx.grad(lambda model: fake_quantize(model)(x).sum())(model)
    np.testing.assert_allclose(gradients["kernel"][...][:, 0], x.sum(0), rtol=1e-5)


def test_an_nnx_models_statistics_still_update():
    rngs, x = nnx.Rngs(0), weights(4, 8)
    model = nnx.Sequential(nnx.BatchNorm(8, momentum=0, rngs=rngs), nnx.Linear(8, 3, rngs=rngs))
    kernel = np.array(model.layers[1].kernel[...])
    fake_quantize(model)(x)
    np.testing.assert_allclose(model.layers[0].mean[...], x.mean(0), rtol=1e-5)
    np.testing.assert_array_equal(model.layers[1].kernel[...], kernel)


def test_training_through_it_beats_rounding_afterwards():
    """Both runs take the same steps. Inputs are correlated, so codes can make up for each other."""
    x = np.float32(RANDOM.normal(size=(512, 8)) @ RANDOM.normal(size=(8, 64)))
    wanted, start = x @ np.float32(RANDOM.normal(size=(64, 16)) / 8), jnp.zeros((64, 16))
    optimizer = optax.adam(optax.linear_schedule(3e-2, 0, 400))

    def loss(weight, rows):
        return ((x[rows] @ weight - wanted[rows]) ** 2).mean()

    def held_out_loss(rounding):
        def step(_, carry):
            weight, state = carry
            gradient = jax.grad(lambda w: loss(rounding(w), np.s_[:384]))(weight)
            update, state = optimizer.update(gradient, state)
            return weight + update, state

        weight, _ = jax.lax.fori_loop(0, 400, step, (start, optimizer.init(start)))
        return loss(j4.dequantize(j4.quantize(weight)), np.s_[384:])

    assert held_out_loss(fake_quantize) < 0.5 * held_out_loss(lambda weight: weight)
