import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.core.trees.leaves import map_weights
from jaxint4.reports.diagnosis import rounding
from jaxint4.reports.diagnosis.api import diagnose

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(3, 259, (8, 128))


def distance(a, b):
    return np.linalg.norm(np.float32(a) - b) / np.linalg.norm(b)


def edited(model, **factors):
    def scale(name, weight):
        factor = next((f for key, f in factors.items() if f"layers/0/{key}" in name), 1)
        return (weight * factor).astype(weight.dtype)

    return map_weights(scale, model)


@pytest.fixture(scope="module")
def found(int4_model, float_model):
    return diagnose(int4_model, float_model, TOKENS, measured=2)


def test_measures_what_swapping_one_layer_does(found, int4_model, float_model):
    def kl(model):
        ours, theirs = (jax.nn.log_softmax(m(TOKENS))[:, 1:] for m in (model, float_model))
        return float((np.exp(theirs) * (theirs - ours)).sum(-1).mean())

    worst = next(x for x in found.layers if x.measured)
    _, index, name, _ = worst.name.split("/")
    weight = getattr(int4_model.layers[int(index)], name).kernel
    swapped = map_weights(lambda path, old: weight if path == worst.name else old, float_model)
    assert (worst.measured, found.total) == pytest.approx((kl(swapped), kl(int4_model)), rel=1e-3)
    assert worst.estimate == pytest.approx(worst.measured, rel=0.35)
    assert sum(x.estimate for x in found.layers) == pytest.approx(found.total, rel=0.25)


def test_simulates_the_error_without_the_original(found, int4_model):
    alone = diagnose(int4_model, tokens=TOKENS, measured=0)
    assert (alone.has_original, alone.total, alone.sample.original) == (False, None, None)
    sums = [sum(x.estimate for x in one.layers) for one in (alone, found)]
    assert sums[0] == pytest.approx(sums[1], rel=0.25)


def test_folded_scales_are_no_damage_and_outliers_show(found, float_model):
    scales = np.where(np.arange(64) == 7, 64.0, 1.0)
    moved = dict.fromkeys(("gate_proj", "up_proj"), 1 / scales[:, None])
    loud = edited(float_model, post_attention_layernorm=scales, **moved)
    folded = diagnose(j4.quantize(float_model), loud, TOKENS, measured=0)
    assert folded.unfolded and not found.unfolded
    sums = [sum(x.estimate for x in one.layers) for one in (folded, found)]
    assert sums[0] == pytest.approx(sums[1], rel=0.15)
    outlier = max(folded.layers, key=lambda x: x.outlier_ratio)
    assert outlier.name.startswith("layers/0/") and outlier.channels.argmax() == 7


def test_rounded_inputs_count_after_smoothing_and_without_the_original(float_model):
    model = j4.quantize(float_model, j4.Format(activations="int4"))
    louder = edited(float_model, post_attention_layernorm=2, gate_proj=0.5, up_proj=0.5)
    plain, folded, alone = (
        diagnose(model, x, TOKENS, measured=1) for x in (float_model, louder, None)
    )
    assert folded.unfolded and not plain.unfolded
    for found in (folded, alone):
        assert found.layers[0].effect == pytest.approx(plain.layers[0].effect, rel=0.25)
        sums = [sum(x.estimate for x in one.layers) for one in (found, plain)]
        assert sums[0] == pytest.approx(sums[1], rel=0.25)  # simulated errors come out 15% low


def test_a_tree_is_ranked_by_its_output_and_not_its_weights():
    def fn(params, x):
        return x @ params["loud"]["kernel"] + 1e-3 * x @ params["quiet"]["kernel"]

    quiet, x = RANDOM.standard_cauchy((64, 64)).clip(-30, 30), RANDOM.normal(size=(9, 64))
    params = {"loud": RANDOM.normal(size=(64, 64)), "quiet": quiet}
    params = {name: {"kernel": jnp.float32(weight)} for name, weight in params.items()}
    assert diagnose(params).layers[0].name == "quiet/kernel"
    result = diagnose(params, fn=fn, args=x)
    swapped = params | {"loud": j4.dequantize(j4.quantize(params["loud"]))}
    assert (result.metric, result.layers[0].name) == ("output", "loud/kernel")
    assert result.layers[0].measured == pytest.approx(distance(fn(swapped, x), fn(params, x)), 1e-3)
    whole = fn(j4.dequantize(j4.quantize(params)), x)
    assert result.total == pytest.approx(distance(whole, fn(params, x)), 1e-3)


def test_group_errors_are_those_of_quantize():
    weight = RANDOM.standard_t(4, (64, 32)).astype(np.float32)
    weight /= np.sqrt(np.mean(weight**2))
    errors = {x.format: x.error for x in rounding.group_errors([weight])}
    for fmt in (j4.INT4, j4.Format("nf4", 16), j4.Format(group_size=32, symmetric=True)):
        assert errors[fmt] == pytest.approx(
            distance(j4.dequantize(j4.quantize(weight, fmt)), weight), 1e-4
        )


@pytest.mark.parametrize("fmt", [j4.INT4, j4.Format("nf4"), j4.Format("int8")], ids=str)
def test_simulated_noise_is_as_large_as_rounding(fmt):
    weight = RANDOM.normal(size=(64, 64)).astype(np.float32)
    packed = j4.quantize(weight, fmt)
    noise = distance(rounding.rounded_again("w", packed), dense := j4.dequantize(packed))
    assert noise == pytest.approx(distance(dense, weight), rel=0.15)


def test_a_wrong_reference_is_refused(int4_model, float_model):
    other = dataclasses.replace(float_model, layers=float_model.layers[::-1])
    for reference, message in ((other, "not what the model"), (int4_model, "plain float")):
        with pytest.raises(ValueError, match=message):
            diagnose(int4_model, reference, TOKENS)
    with pytest.raises(ValueError, match="not quantized"):
        diagnose(float_model, float_model)
