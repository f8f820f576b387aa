"""Which leaves of a tree are quantized, and what comes back."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxint4 as j4
from jaxint4.core.trees.leaves import named_leaves

pytestmark = pytest.mark.filterwarnings("ignore::jaxint4.SlowPathWarning")

WEIGHT = jnp.asarray(np.random.default_rng(0).normal(size=(16, 8)), jnp.float32)


def params():
    layer = {"kernel": WEIGHT, "bias": jnp.ones(8)}
    return {
        "embed": {"embedding": WEIGHT},
        "layers": [{"q_proj": dict(layer), "norm": {"scale": jnp.ones(8)}} for _ in range(2)],
        "head": dict(layer),
        "step": 3,
    }


def quantized_names(tree):
    leaves = named_leaves(tree)
    return {leaf.names[0] for leaf in leaves if isinstance(leaf.value, j4.QuantizedArray)}


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, {"head/kernel", "layers/0/q_proj/kernel", "layers/1/q_proj/kernel"}),
        ({"skip": ["*/head/*", "layers/1"]}, {"layers/0/q_proj/kernel"}),
        ({"skip": "q_proj", "include": "embed"}, {"head/kernel", "embed/embedding"}),
        ({"skip": "layers", "include": "*"}, {"head/kernel", "embed/embedding"}),
        ({"skip": "layers", "include": "head/bias"}, {"head/kernel", "head/bias"}),
    ],
)
def test_selection(options, names):
    tree = params()
    result = j4.quantize(tree, **options)
    assert quantized_names(result) == names
    assert result["step"] == 3
    assert not quantized_names(tree)
    assert jax.tree.structure(j4.dequantize(result)) == jax.tree.structure(tree)


@pytest.mark.parametrize("name", ["embedding", "embed_tokens", "lm_head"])
def test_a_table_is_grouped_along_its_rows(name):
    table = j4.quantize({name: WEIGHT}, include=name)[name]
    np.testing.assert_array_equal(table.take(jnp.arange(16)), j4.dequantize(table))


def test_a_second_pass_gives_the_rest_another_format():
    mixed = j4.quantize(j4.quantize(params(), skip="head"), j4.Format("int8"))
    assert mixed["head"]["kernel"].format.grid == "int8"
    assert mixed["layers"][0]["q_proj"]["kernel"].format == j4.INT4


def test_three_axes_need_axes():
    tree = {name: {"kernel": jnp.ones((4, 2, 3))} for name in ("out", "query")}
    with pytest.raises(ValueError, match=r"out/kernel has shape .* axes="):
        j4.quantize(tree)
    result = j4.quantize(tree, axes={"out": (0, 1), "*": 0})
    assert [result[name]["kernel"].inputs for name in tree] == [8, 4]
    assert j4.quantize(tree, axes=-2)["out"]["kernel"].stack_shape == (4,)


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        (params(), {"skip": ["head", "q_porj"]}, r"'q_porj' matches nothing.*layers/0/q_proj"),
        (params(), {"include": "embedd"}, r"include pattern.*embed/embedding"),
        (params(), {"axes": {"haed": 0}}, r"axes pattern.*head/kernel"),
        (params(), {"skip": "*"}, "matches every weight"),
        ({"w": WEIGHT}, {}, r"nothing to quantize.*include=, from: w"),
        ({}, {}, "nothing to quantize"),
        ({"up": {"kernel": WEIGHT.at[3, 3].set(jnp.nan)}}, {}, "up/kernel holds NaN"),
        (WEIGHT, {"skip": "head"}, "single array"),
    ],
)
def test_bad_input_names_its_cause(tree, options, message):
    with pytest.raises(ValueError, match=message):
        j4.quantize(tree, **options)


def test_quantizing_twice_is_refused():
    with pytest.raises(ValueError, match="quantized already"):
        j4.quantize(j4.quantize(params()), j4.NF4)
    with pytest.raises(TypeError, match="quantized already"):
        j4.quantize(j4.Frozen(j4.quantize(WEIGHT)))


def test_a_long_list_of_names_shows_every_kind():
    tree = {"layers": [params()["layers"][0]] * 100, "tail": params()["head"]}
    with pytest.raises(ValueError, match=r"tail/kernel.* more") as refusal:
        j4.quantize(tree, skip="q_porj")
    assert len(str(refusal.value)) < 300


class Tied(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(16, 8, rngs=nnx.Rngs(0), kernel_metadata={"tag": "wide"})
        self.second = self.first
        self.norm = nnx.LayerNorm(8, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(self.first(x) + self.second(x))


def test_an_nnx_model_runs_and_comes_back():
    model, x = Tied(), WEIGHT.T
    quantized = j4.quantize(model)
    restored = j4.dequantize(quantized)
    assert isinstance(quantized.first.kernel, j4.Frozen)
    assert jax.tree.structure(restored) == jax.tree.structure(model)
    np.testing.assert_allclose(nnx.jit(Tied.__call__)(quantized, x), restored(x), atol=1e-5)


def test_nnx_variables_are_copied_and_stay_shared():
    model = Tied()
    quantized = j4.quantize(model)
    quantized.first.bias[...] += 1
    assert quantized.second.bias[0] == 1
    assert model.first.bias[0] == 0
    assert quantized.first.kernel is quantized.second.kernel


def test_nnx_sharding_names_return_with_the_dense_weight():
    with jax.set_mesh(jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))):
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
        layer = nnx.Linear(16, 8, kernel_init=init, rngs=nnx.Rngs(0))
        restored = j4.dequantize(j4.quantize(layer))
    assert restored.kernel.get_metadata() == layer.kernel.get_metadata()


@pytest.mark.parametrize(
    ("module", "axes"),
    [
        (nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("a", "b"))), None),
        (nn.MultiHeadDotProductAttention(2), {"out": (0, 1), "*": 0}),
    ],
)
def test_a_linen_model_runs_on_quantized_params(module, axes):
    x = WEIGHT.T
    variables = j4.quantize(jax.jit(module.init)(jax.random.key(0), x), axes=axes)
    apply = jax.jit(module.apply)
    np.testing.assert_allclose(apply(variables, x), apply(j4.dequantize(variables), x), atol=1e-5)


def test_import_leaves_flax_alone():
    code = "import sys, jaxint4; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_kernel_that_the_trace_misses_is_named():
    tree = {"used": {"kernel": WEIGHT}, "scaled": {"kernel": WEIGHT}}

    def fn(tree, x):
        return x @ tree["used"]["kernel"] + x @ jnp.tanh(tree["scaled"]["kernel"])

    with pytest.warns(UserWarning, match="^scaled/kernel: left in float") as seen:
        j4.quantize(tree, fn=fn, args=(jnp.ones(16),))
        j4.quantize(tree, fn=fn, args=(jnp.ones(16),), skip="scaled")
    assert [warning.filename for warning in seen] == [__file__]


def test_a_weight_that_packing_would_enlarge_stays_float_unless_it_is_named():
    tree = {
        name: {"kernel": jnp.ones((1024, n), jnp.bfloat16)}
        for name, n in (("router", 8), ("up", 64))
    }
    found = j4.quantize(tree)
    assert found["router"]["kernel"] is tree["router"]["kernel"]
    assert isinstance(found["up"]["kernel"], j4.QuantizedArray)
    assert isinstance(j4.quantize(tree, include="router")["router"]["kernel"], j4.QuantizedArray)
