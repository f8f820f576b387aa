"""Ways of writing a model that are common, though no layer of Flax's own has them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxint4 as j4

X = np.random.default_rng(0).standard_normal((4, 8), np.float32)


def call(model, *args):
    return model(*args)


def linear(seed=0):
    return nnx.Linear(8, 8, rngs=nnx.Rngs(seed))


def stack(axis):
    return nnx.vmap(linear, out_axes=axis)(jax.random.split(jax.random.key(0)))


def assert_as_dense(fn, model, x, strict=True):
    found = j4.fuse(fn, strict)(model, x)
    np.testing.assert_allclose(found, fn(j4.dequantize(model), x), atol=1e-5)


def test_an_empty_part_of_a_split_leaves_the_others_whole():
    assert_as_dense(lambda w, x: x @ jnp.split(w, [0], 1)[1], j4.quantize(X.T), X)


@pytest.mark.parametrize("dtype", ["int32", "bool", "complex64"])
@pytest.mark.filterwarnings("ignore::jaxint4.SlowPathWarning")
def test_inputs_need_not_be_floats(dtype):
    x = (2 * X).astype(dtype)
    assert_as_dense(lambda w, x: x @ w, j4.quantize(X.T), x, strict=dtype != "complex64")


def test_an_nnx_scan_along_another_axis_hands_its_weights_back():
    scanned = nnx.scan(call, in_axes=(1, nnx.Carry), out_axes=nnx.Carry)
    model = j4.quantize(stack(1), axes=0)
    with pytest.warns(j4.SlowPathWarning, match="not a leading one"):
        assert_as_dense(scanned, model, X, strict=False)


@pytest.mark.parametrize("how", ["scan", "vmap"])
def test_the_states_of_an_adapted_model_may_be_merged_inside(how):
    model = j4.add_lora(j4.quantize(stack(0), axes=-2), 2, compute_dtype="float32")
    model.kernel.b[...] = X.reshape(2, 2, 8)
    graph, *states = nnx.split(model, nnx.LoRAParam, ...)

    def run(states, x):
        if how == "vmap":
            return jax.vmap(lambda one: nnx.merge(graph, *one)(x))(states)
        return lax.scan(lambda x, one: (nnx.merge(graph, *one)(x), None), x, states)[0]

    first, second = (lambda x, w=w: x @ w for w in j4.dequantize(model).kernel[...])
    wanted = np.stack([first(X), second(X)]) if how == "vmap" else second(first(X))
    np.testing.assert_allclose(j4.fuse(run, strict=True)(states, X), wanted, atol=1e-4)


class Remembering(nnx.Module):
    def __init__(self):
        self.layer, self.calls, self.cache, self.fresh = linear(), 0, nnx.data(None), True

    def __call__(self, x):
        if self.cache is None:
            self.cache = nnx.Cache(jnp.zeros_like(x))
            del self.fresh
        self.calls += 1
        self.cache[...] += self.calls * self.layer(x)
        return self.cache[...]


def test_attributes_that_a_call_sets_are_kept():
    model = j4.quantize(Remembering())
    dense, fused = j4.dequantize(model), j4.fuse(model, strict=True)
    for _ in range(2):
        np.testing.assert_allclose(fused(X), dense(X), atol=1e-5)
    assert model.calls == 2
    assert not hasattr(model, "fresh")


def test_a_weight_cannot_be_moved_to_another_attribute():
    model = j4.quantize(Remembering())
    with pytest.raises(ValueError, match="moves layer/kernel"):
        j4.fuse(lambda model: setattr(model, "again", model.layer))(model)


def test_a_model_for_one_step_shares_its_statistics_with_the_original():
    model = nnx.Sequential(linear(), nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    adapted = j4.add_lora(model, 2, dropout=0.5)
    j4.fuse(j4.with_dropout(adapted, jax.random.key(0)))(X)
    model(X)
    np.testing.assert_allclose(adapted.layers[1].mean[...], model.layers[1].mean[...], atol=1e-6)


def test_a_newcomers_fn_and_args_are_refused_by_name():
    model = linear()
    with pytest.raises(TypeError, match="must not be the model"):
        j4.quantize(model, fn=model, args=(X,))
    with pytest.raises(TypeError, match="got a list"):
        j4.quantize(model, fn=call, args=[X])
    with pytest.raises(TypeError, match="Pass its apply"):
        j4.fuse(nn.Dense(8))
