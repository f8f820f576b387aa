import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.calibration.solver import feedback
from jaxint4.calibration.solver.gptq import Damping, Statistics, solve

INPUTS, OUTPUTS = 150, 72  # a short last group, and a part of a second panel
RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(0, 0.02, (INPUTS, OUTPUTS)).astype(np.float32)


def correlated(rows, width):
    return (RNG.normal(size=(rows, width)) / np.arange(1, width + 1) ** 0.7) @ RNG.normal(
        size=(width, width)
    )


X = correlated(1000, INPUTS).astype(np.float32)


def solved(x=X, weight=WEIGHT, grid=j4.INT4, **options):
    return solve(jnp.asarray(weight), Statistics(jnp.asarray(x.T @ x)), grid, **options)


def error(quantized, x=X, weight=WEIGHT):
    return np.sum((x @ (np.float64(j4.dequantize(quantized)) - weight)) ** 2)


def test_a_fixed_grid_gives_the_codes_of_textbook_gptq():
    base = j4.quantize(WEIGHT, j4.Format(group_size=None, symmetric=True))
    step = np.float64(base.unpack()[1]).ravel()[:OUTPUTS]
    hessian = np.float64(X.T @ X)
    hessian += 0.1 * np.diag(hessian).mean() * np.eye(INPUTS)
    order = np.argsort(-np.diag(hessian))
    inverse, rest = np.linalg.inv(hessian[order][:, order]), np.float64(WEIGHT[order])
    codes = np.zeros_like(rest)
    for i, row in enumerate(order):
        codes[row] = np.clip(np.round(rest[i] / step), -7, 7)
        rest -= np.outer(inverse[i] / inverse[i, i], rest[i] - codes[row] * step)
        inverse -= np.outer(inverse[i], inverse[i]) / inverse[i, i]

    found = solved(grid=base, damping=Damping(rounding=0.1)).weight
    assert np.mean(found.codes() == codes) > 0.995  # a tie may fall either way in float32
    np.testing.assert_array_equal(found.scales, base.scales)
    np.testing.assert_array_equal(
        solved(weight=j4.dequantize(base), grid=base).weight.codes(), base.codes()
    )


@pytest.mark.parametrize(
    "fmt",
    [
        j4.INT4,
        j4.NF4,
        j4.Format("fp4", 16),
        j4.Format("int4", None, symmetric=True),
        j4.Format("int8", 32, double_quant="fp8"),
    ],
    ids=str,
)
def test_every_format_beats_rounding_at_the_same_size(fmt):
    found, nearest = solved(grid=fmt), j4.quantize(WEIGHT, fmt)
    assert found.weight.format == fmt and found.weight.nbytes == nearest.nbytes
    assert error(found.weight) < 0.4 * error(nearest) and found.note is None


def test_feedback_between_outputs_lowers_the_loss_that_weighs_them():
    mixing = correlated(300, OUTPUTS).astype(np.float32)
    seen = Statistics(jnp.asarray(X.T @ X), outputs=jnp.asarray(mixing.T @ mixing)[None])

    def loss(weight):
        return np.sum((X @ (j4.dequantize(weight) - WEIGHT) @ mixing.T) ** 2)

    assert loss(solve(jnp.asarray(WEIGHT), seen, j4.INT4).weight) < 0.6 * loss(solved().weight)


def test_a_miss_is_made_up_for():
    wanted = WEIGHT + RNG.normal(0, 0.01, WEIGHT.shape).astype(np.float32)
    seen = Statistics(jnp.asarray(X.T @ X), jnp.asarray(X.T @ X @ (wanted - WEIGHT)))
    found = solve(jnp.asarray(WEIGHT), seen, j4.INT4).weight
    assert error(found, weight=wanted) < 0.2 * error(solved().weight, weight=wanted)


def test_the_factors_rebuild_the_hessian():
    hessian = X.T @ X / len(X) + np.eye(INPUTS, dtype=np.float32)
    feed, pivots = feedback.factor(jnp.asarray(hessian))
    upper = np.eye(INPUTS) + feed
    np.testing.assert_allclose(upper * pivots @ upper.T, hessian, atol=1e-4)


def test_a_singular_hessian_gets_more_damping_and_says_so():
    x = np.tile(X[:1], (8, 1))
    found = solved(x, damping=Damping(0.0, 0.0, 0.0))
    assert "damping was raised" in found.note
    assert error(found.weight, x) < error(j4.quantize(WEIGHT), x)
    assert np.abs(j4.dequantize(found.weight) - WEIGHT).max() < 0.03


def test_dead_inputs_are_rounded_and_not_erased():
    x = X * (np.arange(INPUTS) != 7).astype(np.float32)
    assert np.corrcoef(j4.dequantize(solved(x).weight)[7], WEIGHT[7])[0, 1] > 0.98
    found = solved(0 * X)
    assert "all zero" in found.note
    np.testing.assert_array_equal(found.weight.words, j4.quantize(WEIGHT).words)


@pytest.mark.parametrize("size", [1e-20, 1e-6, 1e6])
@pytest.mark.parametrize("fmt", [j4.INT4, j4.NF4], ids=str)
def test_the_weights_size_does_not_matter_and_zeros_stay_zero(size, fmt):
    weight = WEIGHT * np.float32(size) * (np.arange(OUTPUTS) != 3)
    found = solved(weight=weight, grid=fmt).weight
    assert error(found, weight=weight) < 0.4 * error(j4.quantize(weight, fmt), weight=weight)
    assert not j4.dequantize(found)[:, 3].any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_values_that_are_not_finite_name_the_layer(value):
    hessian, weight = X.T @ X, WEIGHT.copy()
    hessian[3, 5] = weight[3, 5] = value
    for w, h in ((WEIGHT, hessian), (weight, X.T @ X)):
        with pytest.raises(ValueError, match="layers/3/up_proj met NaN"):
            solve(jnp.asarray(w), Statistics(jnp.asarray(h)), j4.INT4, name="layers/3/up_proj")
