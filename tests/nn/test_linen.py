"""`Int4Dense` beside `nn.Dense`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxint4 as j4

pytestmark = pytest.mark.filterwarnings("ignore::jaxint4.SlowPathWarning")

KEY = jax.random.key(0)
X = jnp.asarray(np.random.default_rng(0).normal(size=(3, 64)), jnp.float32)


class Block(nn.Module):
    dense: type

    @nn.compact
    def __call__(self, x, _=None):
        return nn.tanh(self.dense(64, bias_init=nn.initializers.normal())(x)), None


def scanned(dense, collections=("params", "frozen")):
    axes = dict.fromkeys(collections, 0)
    return nn.scan(nn.remat(Block), variable_axes=axes, split_rngs={"params": True}, length=2)(
        dense
    )


def mapped(dense):
    axes = {"params": 0, "frozen": 0}
    options = {"in_axes": None, "axis_size": 2, "split_rngs": {"params": True}}
    return nn.vmap(Block, variable_axes=axes, **options)(dense)


@pytest.mark.parametrize("build", [Block, scanned, mapped])
def test_it_is_the_float_model_rounded(build):
    floats, model = build(nn.Dense), build(j4.linen.Int4Dense)
    quantized = j4.quantize(jax.jit(floats.init)(KEY, X), axes=-2)
    variables = jax.jit(model.init)(KEY, X)
    jax.tree.map(np.testing.assert_array_equal, variables, j4.linen.freeze(quantized))

    def gradient(model, variables):
        return jax.jit(jax.grad(lambda x: model.apply(variables, x)[0].sum()))(X)

    expected = gradient(floats, j4.dequantize(quantized))
    np.testing.assert_allclose(gradient(model, variables), expected, atol=1e-3)
    np.testing.assert_allclose(gradient(model, quantized), expected, atol=1e-3)
    np.testing.assert_allclose(gradient(floats, quantized), expected, atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"use_bias": False}, {"dtype": jnp.float16}, {"param_dtype": jnp.bfloat16}]
)
def test_types_are_promoted_as_in_dense(options):
    x = X.astype(jnp.bfloat16)
    ours, theirs = (
        jax.eval_shape(kind(8, **options).init_with_output, KEY, x)[0]
        for kind in (j4.linen.Int4Dense, nn.Dense)
    )
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


def test_an_optimizer_sees_only_the_bias():
    model = j4.linen.Int4Dense(64, format=j4.NF4)
    variables = model.init(KEY, X)
    params, optimizer = variables["params"], optax.adamw(0.1, weight_decay=0.5)
    grads = jax.grad(lambda params: model.apply(variables | {"params": params}, X).sum())(params)
    assert list(optimizer.update(grads, optimizer.init(params), params)[0]) == ["bias"]
    assert variables["frozen"]["kernel"].format == j4.NF4


def test_a_layer_called_twice_has_one_kernel():
    def twice(layer, x):
        return layer(layer(x))

    model = j4.linen.Int4Dense(64)
    result, variables = model.init_with_output(KEY, X, method=twice)
    np.testing.assert_array_equal(result, model.apply(variables, X, method=twice))


def test_bad_input_names_its_remedy():
    model, floats = j4.linen.Int4Dense(64), nn.Dense(64).init(KEY, X)
    variables = model.init(KEY, X)
    refused = functools.partial(pytest.raises, ValueError)
    with pytest.raises(TypeError, match=r"jaxint4\.linen\.freeze"):
        model.apply(floats, X)
    with refused(match="'frozen' collection"):
        model.apply({"params": variables["params"]}, X)
    with refused(match="variable_axes"):
        scanned(j4.linen.Int4Dense, ["params"]).init(KEY, X)
    with refused(match=r"needs \(64, 8\)"):
        j4.linen.Int4Dense(8).apply(variables, X)
    with refused(match=r"jaxint4\.quantize"):
        j4.linen.freeze(floats)
    with refused(match="all of a model's variables"):
        j4.linen.freeze(floats["params"])
