import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxint4 as j4
from jaxint4.core.trees.adapters import without_lora
from jaxint4.ops.matmul.api import matmuls


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def trained(tree, size=0.1):
    trainable, frozen = j4.partition(tree)
    return j4.combine(jax.tree.map(lambda x: size * normal(x.size, *x.shape), trainable), frozen)


def close(found, wanted, tolerance=0.01):
    assert np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max()


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("fmt", [None, j4.NF4])
def test_products_match_the_formula(fmt, stack):
    base = normal(0, *stack, 70, 24)
    base = j4.quantize(base, fmt) if fmt else base
    w = trained(j4.add_lora(base, 4, 12, axes=-2), size=1)
    dense = np.asarray(j4.dequantize(base)) + 3 * np.asarray(w.a) @ np.asarray(w.b)
    x, y = normal(1, 5, 70), normal(2, 5, 24)
    close(j4.dequantize(w), dense)
    close(j4.matmul(x, w), x @ dense)
    close(j4.matmul(x[0], w), x[0] @ dense)
    close(j4.matmul(y, w, transpose=True), y @ dense.mT)
    close(matmuls(x, [base, w])[1], x @ dense)
    assert j4.explain(x, w) == j4.explain(x, base)


def test_gradients_reach_the_factors_alone():
    w, x = trained(j4.add_lora(normal(0, 64, 24), 4)), normal(1, 9, 64)
    found = jax.grad(lambda w: (j4.matmul(x, w) ** 2).sum())(w)
    wanted = jax.grad(lambda a, b: ((x @ (w.base + 2 * a @ b)) ** 2).sum(), (0, 1))(w.a, w.b)
    close(found.a, wanted[0])
    close(found.b, wanted[1])
    assert not found.base.any()


def test_the_backward_pass_keeps_no_dense_base():
    trainable, frozen = j4.partition(j4.add_lora(j4.quantize(normal(0, 256, 192)), 4))
    _, back = jax.vjp(
        lambda t, x: j4.matmul(x, j4.combine(t, frozen)), trainable, normal(1, 8, 256)
    )
    assert max(leaf.size for leaf in jax.tree.leaves(back)) < 256 * 192 / 4


def test_small_steps_add_up_in_a_users_loop():
    ones = jnp.ones((4, 4), jnp.bfloat16)
    trainable, _ = j4.partition(j4.LoraArray(ones, ones, ones))
    for _ in range(10):
        trainable = optax.apply_updates(trainable, jax.tree.map(lambda x: 1e-4 * ones, trainable))
    np.testing.assert_allclose(trainable.a, 1.001, rtol=1e-5)


def test_scale_and_choice_of_layers(int4_model):
    model = j4.add_lora(int4_model, 16, 32, layers="q_proj", rank_stabilized=True, skip="layers/1")
    model = j4.add_lora(model, 2, 1, layers="v_proj")
    first, second = model.layers
    assert (first.q_proj.kernel.scale, second.v_proj.kernel.scale) == (8, 0.5)
    assert len(jax.tree.leaves(j4.partition(model)[0])) == 6
    assert len(jax.tree.leaves(j4.partition(model, include="norm")[0])) == 7
    np.testing.assert_array_equal(model([[1, 5, 9]]), int4_model([[1, 5, 9]]))
    chex.assert_trees_all_equal(j4.combine(*j4.partition(model)), model)
    chex.assert_trees_all_equal(without_lora(model), int4_model)
    assert "group 64 + rank 16" in str(j4.summary(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "q_porj"}, "q_proj"),
        ({"rank": 0}, "rank"),
        ({"alpha": float("nan")}, "alpha"),
        ({"dropout": 1}, "dropout"),
        ({"skip": "kernel"}, "nothing to adapt"),
    ],
)
def test_bad_options(int4_model, options, message):
    with pytest.raises(ValueError, match=message):
        j4.add_lora(int4_model, **options)


def test_wrong_order_of_steps(float_model):
    with pytest.raises(ValueError, match="add_lora first"):
        j4.partition(float_model)
    model = j4.add_lora(float_model)
    with pytest.raises(ValueError, match="adapters already"):
        j4.add_lora(model)
    with pytest.raises(ValueError, match="Quantize before add_lora"):
        j4.quantize(model)


def test_dropout_is_unbiased_and_only_in_training():
    w = j4.LoraArray(jnp.zeros((512, 1)), jnp.ones((512, 1)), jnp.ones((1, 1)), dropout=0.25)
    x = jnp.ones((400, 512))
    assert (j4.matmul(x, w) == 512).all()
    y = np.asarray(j4.matmul(x, j4.with_dropout(w, jax.random.key(0))))
    assert y.mean() == pytest.approx(512, rel=0.005)
    assert y.std() == pytest.approx((512 * 0.25 / 0.75) ** 0.5, rel=0.15)


@pytest.mark.parametrize("layers", ["kernel", "lm_head", "embed_tokens"])
@pytest.mark.parametrize("layout", ["native", "dense"])
def test_saving_keeps_the_logits(int4_model, tmp_path, layers, layout):
    model, tokens = trained(j4.add_lora(int4_model, layers=layers), 0.03), [[1, 5, 9, 200]]
    j4.save(model, tmp_path, layout)
    loaded = j4.load(tmp_path)
    assert loaded.config.tied == (layers == "kernel")
    assert np.abs(model(tokens) - int4_model(tokens)).max() > 0.1
    close(loaded(tokens), model(tokens), 0 if layout == "native" else 0.005)


def test_a_broken_adapter_is_not_saved(int4_model, tmp_path):
    with pytest.raises(ValueError, match="NaN"):
        j4.save(trained(j4.add_lora(int4_model), np.nan), tmp_path)


def test_nnx_trains_the_factors():
    layer, x = j4.Int4Dense(64, 8, rngs=nnx.Rngs(0)), normal(0, 5, 64)
    model = j4.add_lora(layer, 4)
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        only = nnx.DiffState(0, nnx.LoRAParam)
        optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).sum(), argnums=only)(model))

    for _ in range(5):
        step(model, optimizer)
    assert (model(x) ** 2).sum() < 0.8 * (layer(x) ** 2).sum()
    close(j4.dequantize(model)(x), model(x))
    np.testing.assert_array_equal(j4.combine(*j4.partition(model))(x), model(x))
    np.testing.assert_array_equal(without_lora(model)(x), layer(x))


def test_attention_kernels_keep_their_axes():
    w = trained(j4.add_lora(j4.quantize(normal(0, 4, 16, 32), axes=(0, 1)), 2))
    assert (w.a.shape, w.b.shape) == ((64, 2), (2, 32))
    exact = dataclasses.replace(w, compute_dtype=np.dtype("float32"))
    close(exact.update().reshape(64, 32), 2 * w.a @ w.b, 1e-6)
