"""`Int4Dense` beside `nnx.Linear`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxint4 as j4

pytestmark = pytest.mark.filterwarnings("ignore::jaxint4.SlowPathWarning")

X = jnp.asarray(np.random.default_rng(0).normal(size=(3, 64)), jnp.float32)


def rounded(linear, fmt=j4.INT4):
    return j4.dequantize(j4.quantize(linear, fmt, axes=-2))


def new_layer(kind=j4.Int4Dense, seed=0, **options):
    return kind(64, 64, bias_init=nnx.initializers.normal(), rngs=nnx.Rngs(seed), **options)


@pytest.mark.parametrize(
    ("options", "x_dtype"),
    [
        ({}, jnp.bfloat16),
        ({"use_bias": False, "precision": "highest"}, jnp.int32),
        ({"dtype": jnp.bfloat16}, jnp.float32),
        ({"param_dtype": jnp.bfloat16}, jnp.bfloat16),
        ({"param_dtype": jnp.bfloat16, "preferred_element_type": jnp.float32}, jnp.bfloat16),
    ],
)
def test_it_is_the_float_layer_rounded(options, x_dtype):
    linear, x = new_layer(nnx.Linear, **options), X.astype(x_dtype)
    expected = rounded(linear)(x)
    for layer in (new_layer(**options), j4.Int4Dense.from_linear(linear)):
        assert layer(x).dtype == expected.dtype
        np.testing.assert_allclose(np.float32(layer(x)), np.float32(expected), atol=0.04)
    assert isinstance(linear.kernel, nnx.Param)


def test_from_linear_keeps_a_quantized_kernel():
    quantized = j4.quantize(new_layer(nnx.Linear), j4.NF4)
    layer = j4.Int4Dense.from_linear(quantized)
    assert layer.format == j4.NF4
    np.testing.assert_allclose(layer(X), j4.dequantize(layer)(X), atol=1e-4)
    with pytest.raises(ValueError, match="quantized already"):
        j4.Int4Dense.from_linear(quantized, j4.INT4)


def test_state_loads_into_a_differently_initialized_layer():
    source, target = (new_layer(seed=seed, format=j4.NF4) for seed in (0, 1))
    nnx.update(target, nnx.state(source))
    np.testing.assert_array_equal(target(X), source(X))
    np.testing.assert_array_equal(nnx.merge(*nnx.split(source))(X), source(X))
    abstract = nnx.eval_shape(lambda: new_layer(format=j4.NF4))
    np.testing.assert_array_equal(
        nnx.merge(nnx.graphdef(abstract), nnx.state(source))(X), source(X)
    )


def test_float_state_must_be_quantized_first():
    layer, linear = new_layer(), new_layer(nnx.Linear, 1)
    nnx.update(layer, j4.quantize(nnx.state(linear)))
    np.testing.assert_allclose(layer(X), rounded(linear)(X), atol=1e-4)
    nnx.update(layer, nnx.state(linear))
    with pytest.raises(TypeError, match="Quantize the state first"):
        layer(X)


def test_weight_decay_moves_the_bias_alone():
    layer = new_layer()
    before = nnx.clone(layer)
    optimizer = nnx.Optimizer(layer, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: layer(X).sum())(layer))

    step(layer, optimizer)
    assert (layer.bias[...] != before.bias[...]).all()
    jax.tree.map(np.testing.assert_array_equal, layer.kernel, before.kernel)


def test_a_stack_under_vmap_scan_remat_and_grad():
    def stack_of(kind):
        return nnx.vmap(lambda key: new_layer(kind, key))(jax.random.split(jax.random.key(0), 3))

    @nnx.jit
    def run(stack):
        chain = nnx.scan(nnx.remat(lambda x, layer: layer(x)), out_axes=nnx.Carry)
        side_by_side = nnx.vmap(lambda layer: layer(X))(stack)
        return side_by_side, nnx.grad(lambda x, stack: chain(x, stack).sum())(X, stack)

    expected = run(rounded(stack_of(nnx.Linear)))
    for stack in (stack_of(j4.Int4Dense), j4.Int4Dense.from_linear(stack_of(nnx.Linear))):
        for actual, wanted in zip(run(stack), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-3)


def test_every_linear_of_a_model_can_be_swapped():
    model = nnx.Sequential(new_layer(nnx.Linear), nnx.relu, new_layer(nnx.Linear, 1))
    swapped = nnx.recursive_map(
        lambda _, m: j4.Int4Dense.from_linear(m) if type(m) is nnx.Linear else m, model
    )
    assert [type(m.layers[2]) for m in (model, swapped)] == [nnx.Linear, j4.Int4Dense]
    np.testing.assert_allclose(swapped(X), rounded(model)(X), atol=1e-4)


def test_matmul_takes_the_variable():
    layer = new_layer(use_bias=False)
    np.testing.assert_array_equal(j4.matmul(X, layer.kernel), layer(X))


def test_bad_input_names_its_cause():
    with pytest.raises(ValueError, match="dot_general"):
        new_layer(dot_general=lambda *args, **options: None)
    with pytest.raises(TypeError, match="LoRALinear"):
        j4.Int4Dense.from_linear(new_layer(nnx.LoRALinear, lora_rank=2))
    with pytest.raises(ValueError, match=r"\(3, 5\)"):
        new_layer()(X[:, :5])
