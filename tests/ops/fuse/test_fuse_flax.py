"""Unmodified Flax models, and the ways that arguments and state pass through `fuse`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxint4 as j4
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.ops.fuse import fuse, weight_uses

pytestmark = pytest.mark.filterwarnings("error::jaxint4.SlowPathWarning")

X = np.random.default_rng(0).normal(size=(2, 3, 64)).astype(np.float32)
TOKENS = np.array([[1, 5, 9], [30, 0, 5]], np.int32)
KERNEL = X.reshape(64, 6) / 8


def close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3), got, want)


def held(tree):
    """By name, each quantized weight's stack and contracted axes."""
    weights = {leaf.names[0]: leaf.value for leaf in named_leaves(tree)}
    return {n: (w.stack_shape, w.in_axes) for n, w in weights.items() if hasattr(w, "in_axes")}


def filled(shapes):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda s: (rng.normal(size=s.shape) / 8).astype(s.dtype), shapes)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(1, name="attention")(x)
        return x + nn.Einsum((64, 64), "btd,fd->btf", name="mix")(x), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(32, 64, name="embed")
        scanned = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        x, _ = nn.scan(nn.remat(Block), **scanned)(name="blocks")(embed(tokens), None)
        return embed.attend(x)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(64, 64, rngs=rngs)
        self.norm = nnx.BatchNorm(64, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.same_norm = self.norm

    def __call__(self, x, sow=False):
        x = self.same_norm(self.norm(self.linear(x)))
        if sow:
            self.sow(nnx.Intermediate, "seen", x)
        return self.drop(x)


@pytest.fixture(scope="module")
def linen_params():
    params = filled(jax.eval_shape(Linen().init, jax.random.key(0), TOKENS))
    return j4.quantize(params, fn=Linen().apply, args=(TOKENS,), include="embedding")


def test_linen_axes(linen_params):
    attention = "params/blocks/attention/{}/kernel".format
    assert held(linen_params) == {
        **{attention(name): ((2,), (0,)) for name in ("query", "key", "value")},
        attention("out"): ((2,), (0, 1)),
        "params/blocks/mix/kernel": ((2,), (1,)),
        "params/embed/embedding": ((), (1,)),
    }


def test_linen_values_and_gradients(linen_params):
    tree = j4.add_lora(linen_params, 2, layers=["out", "embedding"], compute_dtype=jnp.float32)
    factors, rest = j4.partition(tree)

    def gradient(apply):
        loss = lambda f: jnp.sin(apply(j4.combine(f, rest), TOKENS)).mean()  # noqa: E731
        return jax.jit(jax.value_and_grad(loss))(filled(factors))

    dense = gradient(lambda tree, x: Linen().apply(j4.dequantize(tree), x))
    close(gradient(fuse(Linen().apply, strict=True)), dense)


def test_weights_closed_over_or_bound(linen_params):
    want = jax.jit(Linen().apply)(j4.dequantize(linen_params), TOKENS)
    close(fuse(Linen().bind(linen_params), strict=True)(TOKENS), want)
    weight = j4.quantize(KERNEL)
    for fn in (lambda x: jnp.dot(x, weight), functools.partial(lambda x, w: x @ w, w=weight)):
        close(fuse(fn, strict=True)(X), X @ j4.dequantize(weight))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Flax's, about sow
def test_nnx_state_updates_as_without_fuse():
    model = j4.quantize(Nnx(nnx.Rngs(0)))
    dense, fused = j4.dequantize(model), fuse(model, strict=True)
    first, second = fused(X), fused(X)
    close((first, second), (dense(X), dense(X)))
    assert ((first == 0) != (second == 0)).any()
    close(model.norm.mean[...], dense.norm.mean[...])
    assert model.norm.mean[...].any()
    model.eval()
    assert fused(X, sow=True).all()
    assert model.seen[0].shape == X.shape


def test_nnx_training_moves_only_the_factors():
    model = j4.add_lora(j4.quantize(Nnx(nnx.Rngs(0))), 2)
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.LoRAParam)
    loss = fuse(lambda model: ((model(X) - 1) ** 2).mean(), strict=True)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model))

    step(model, optimizer)
    assert model.linear.kernel.b[...].any() and model.norm.mean[...].any()
    assert not model.linear.bias[...].any()


def test_nnx_transforms_hand_the_weights_back():
    stack = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 2)
    )

    def fn(stack, x):
        one = nnx.remat(lambda layer, x: nnx.cond(x.sum() > 0, *[lambda m, x: m(x)] * 2, layer, x))
        x = nnx.scan(one, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(stack, x)
        return nnx.jit(nnx.vmap(lambda layer: layer(x)))(stack)

    stack = j4.quantize(stack, fn=fn, args=X)
    close(fuse(fn, strict=True)(stack, X), fn(j4.dequantize(stack), X))
    assert held(stack) == {"kernel": ((2,), (0,))}


def test_changing_a_quantized_weight_inside_is_refused():
    def fn(layer):
        layer.kernel[...] = jnp.zeros((64, 8))

    with pytest.raises(ValueError, match="changes or moves kernel"):
        fuse(fn)(j4.quantize(nnx.Linear(64, 8, rngs=nnx.Rngs(0))))


def test_int4dense_and_variable_methods_work_inside():
    layer = j4.Int4Dense(64, 8, use_bias=False, rngs=nnx.Rngs(0))
    close(fuse(lambda m, x: m(x) + x @ m.kernel.get_value(), strict=True)(layer, X), 2 * layer(X))
    linen = j4.linen.Int4Dense(8)
    variables = linen.init(jax.random.key(0), X)
    close(fuse(linen.apply, strict=True)(variables, X), linen.apply(variables, X))


def test_python_values_are_static_and_calls_are_cached():
    traces = []

    @fuse
    def fn(weight, x, *, how, times=1):
        traces.append(how)
        y = getattr(jnp, how)(x @ weight)
        return {"y": [y] * times, "how": how, "weight": weight}

    weight = j4.quantize(KERNEL)
    for x in (X, X + 1):
        result = fn(weight, x, how="sin", times=2)
    assert traces == ["sin"] and result["how"] == "sin"
    assert isinstance(result["weight"], j4.QuantizedArray)
    close(result["y"], [jnp.sin(x @ j4.dequantize(weight))] * 2)
    with pytest.raises(TypeError, match="neither an array, a pytree nor hashable"):
        fn(weight, X, how={"sin"})


def test_adapter_dropout_is_that_of_matmul():
    weight = j4.add_lora(j4.quantize(KERNEL), 2, dropout=0.5)
    factors, rest = j4.partition(weight)
    weight = j4.combine(filled(factors), rest)
    dropping, fn = j4.with_dropout(weight, jax.random.key(0)), fuse(lambda w, x: x @ w, strict=True)
    close(fn(dropping, X), j4.matmul(X, dropping))
    assert not np.allclose(fn(dropping, X), fn(weight, X), atol=0.01)


def test_the_backward_pass_keeps_nothing_dense():
    stack, ids = j4.quantize(np.ones((2, 256, 256), np.float32)), np.array([0, 1, 1])

    def fn(stack, x):
        x = jax.lax.scan(lambda x, w: (jnp.sin(x @ w), None), x, stack)[0]
        return jnp.einsum("bd,bdf->bf", x, stack[ids])

    pull = jax.eval_shape(lambda x: jax.vjp(lambda x: fuse(fn)(stack, x), x)[1], jnp.ones((3, 256)))
    assert max(leaf.size for leaf in jax.tree.leaves(pull)) <= stack.words.size


def test_plain_weights_are_found_whatever_their_names():
    shapes = {"w1": (64, 64), "pos": (1, 3, 64), "table": (32, 64), "conv": (3, 64, 64)}
    tree = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    tree["cache"] = {"keys": np.ones((5, 64), np.float32)}

    def fn(p, tokens):
        x = (p["table"][tokens] + p["pos"]) @ p["w1"]
        x = jax.lax.conv_general_dilated(
            x, p["conv"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
        )
        return x @ p["table"].T, x @ p["cache"]["keys"].T

    traced = {"fn": fn, "args": (TOKENS,)}
    assert held(j4.quantize(tree, **traced)) == {"w1": ((), (0,))}
    assert held(j4.quantize(tree, include="conv", skip="w1", **traced)) == {"conv": ((), (0, 1))}
    assert list(weight_uses(j4.add_lora(tree, **traced), **traced)) == ["w1"]
    with pytest.raises(ValueError, match="is a matrix that fn multiplies by"):
        j4.quantize(tree, fn=lambda p: p["w1"].sum())
    with pytest.raises(ValueError, match="need fn="):
        j4.quantize(tree, args=(TOKENS,))


def test_the_halves_of_a_partition_may_be_joined_inside():
    factors, rest = j4.partition(j4.add_lora(j4.quantize(KERNEL), 2))
    fn = fuse(lambda factors, rest: X @ jnp.asarray(j4.combine(factors, rest)), strict=True)
    close(fn(filled(factors), rest), j4.matmul(X, j4.combine(filled(factors), rest)))


def test_a_bias_with_heads_is_no_matrix():
    tree = {"query": {"kernel": KERNEL, "bias": np.ones((2, 3), np.float32)}}
    for changed in (j4.quantize(tree, include="query"), j4.add_lora(tree, layers="query")):
        assert changed["query"]["bias"] is tree["query"]["bias"]


def test_traced_weights_and_their_adapters_are_saved(linen_params, tmp_path):
    tree = j4.add_lora(linen_params, 2, layers="out")
    j4.save(tree, tmp_path / "tree")
    loaded = j4.load(tmp_path / "tree")
    assert jax.tree.structure(loaded) == jax.tree.structure(tree)
    jax.tree.map(np.testing.assert_array_equal, loaded, tree)


def test_skipping_one_name_of_a_shared_weight_skips_it():
    shared = nnx.Param(KERNEL)
    tree = j4.add_lora({"a": shared, "b": shared, "c": KERNEL}, layers="*", skip="a")
    assert tree["a"] is tree["b"] and isinstance(tree["c"], j4.LoraArray)
