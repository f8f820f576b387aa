import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.ops.matmul.activations import byte_levels, round_activations
from jaxint4.ops.matmul.api import matmuls


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def rounded(x, largest):
    runs = np.split(np.float64(x), range(64, x.shape[-1], 64), axis=-1)
    steps = [np.abs(run).max(-1, keepdims=True) / largest for run in runs]
    return np.concatenate([np.round(r / s) * s for r, s in zip(runs, steps, strict=True)], -1)


def assert_close(result, expected, tolerance=2e-6):
    assert np.linalg.norm(np.float64(result) - expected) <= tolerance * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def weight():
    return j4.quantize(jnp.asarray(normal(200, 70, seed=1)))


@pytest.mark.parametrize("implementation", ["xla", None])
@pytest.mark.parametrize(("activations", "largest"), [("int8", 127), ("int4", 7)])
def test_the_product_is_that_of_the_rounded_activations(
    weight, implementation, activations, largest
):
    x, dense = normal(3, 200), np.float64(j4.dequantize(weight))
    options = {"activations": activations, "implementation": implementation}
    assert_close(j4.matmul(x, weight, **options), rounded(x, largest) @ dense)
    y = normal(3, 70)
    assert_close(j4.matmul(y, weight, transpose=True, **options), rounded(y, largest) @ dense.T)


def test_weights_that_share_x_round_it_alike(weight):
    x = normal(3, 200)
    for result in matmuls(x, [weight, weight], activations="int4"):
        assert_close(result, rounded(x, 7) @ np.float64(j4.dequantize(weight)))


def test_tables_move_no_further_than_stated():
    for grid, limit in (("nf4", 0.004), ("fp4", 1e-12)):
        codes, unit = byte_levels(j4.Format(grid).levels)
        assert max(map(abs, codes)) <= 127
        assert np.abs(np.array(codes) * unit - j4.Format(grid).levels).max() <= limit


def test_the_gradient_passes_straight_through(weight):
    x, pull = normal(3, 200), normal(3, 70, seed=2)
    gradient = jax.grad(lambda x: (j4.matmul(x, weight, activations="int4") * pull).sum())(x)
    assert_close(gradient, pull @ np.float64(j4.dequantize(weight)).T)
    assert (jax.grad(lambda x: round_activations(x, "int4").sum())(x) == 1).all()


@pytest.mark.parametrize("implementation", ["xla", None])
def test_extreme_rows_keep_to_themselves(weight, implementation):
    x = normal(6, 200) * np.float32([[1], [1], [1], [0], [1e-30], [1e30]])
    x[0, 70], x[1, 199], x[2, 0] = np.nan, np.inf, -np.inf
    y = j4.matmul(x, weight, activations="int8", implementation=implementation)
    assert np.isnan(y[:3]).all()
    assert not y[3].any()
    for row in (4, 5):
        assert_close(y[row], rounded(x[row], 127) @ np.float64(j4.dequantize(weight)))


def test_adapters_see_unrounded_activations(weight):
    adapted = j4.add_lora({"kernel": weight}, rank=4, key=jax.random.key(0))["kernel"]
    adapted = jax.tree.map(lambda a: a + 1 if a.shape == (4, 70) else a, adapted)
    x = normal(3, 200)
    update = j4.matmul(x, adapted) - j4.matmul(x, weight)
    expected = j4.matmul(x, weight, activations="int4") + update
    assert np.abs(update).max() > 1
    assert_close(j4.matmul(x, adapted, activations="int4"), np.float64(expected))


def test_explain_says_which_products_run(weight):
    choice = j4.explain(normal(3, 200), weight, activations="int8")
    assert choice.fallback or "8-bit integer products; x is rounded to int8" in choice.reason
    reason = j4.explain(normal(3, 70), weight, activations="int8", transpose=True).reason
    assert "rounded to int8 but multiplied as float32" in reason


def test_refusals(weight):
    with pytest.raises(ValueError, match="needs a quantized weight"):
        j4.matmul(normal(3, 200), normal(200, 70), activations="int8")
    with pytest.raises(ValueError, match="activations must be"):
        j4.matmul(normal(3, 200), weight, activations="fp8")
