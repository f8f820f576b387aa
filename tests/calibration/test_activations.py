"""W4A8 and W4A4: smoothing, rotation, and what comes after them."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4 import cli
from jaxint4.calibration.networks import folding, passes
from jaxint4.calibration.networks.base import Sensitivity
from jaxint4.calibration.solver import awq
from jaxint4.calibration.solver import gptq as solver
from jaxint4.models.stages.attention import QKV

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(3, 259, (2, 400))
SIZES = np.float32(np.where(np.arange(64) % 16 == 3, 30, 1))
X = np.float32(RANDOM.normal(size=(512, 64))) * SIZES
WEIGHT = np.float32(RANDOM.normal(size=(64, 64))) / SIZES[:, None]
W4A4 = j4.Format(activations="int4", rotation=64)


def error(weight):
    return np.linalg.norm(j4.matmul(X, weight) - X @ WEIGHT) / np.linalg.norm(X @ WEIGHT)


@pytest.fixture(scope="module")
def spiked(float_model):
    """The same function, with a few inputs of q, k and v thirty times as large."""

    def spike(block):
        kernels = {n: getattr(block, n).kernel / SIZES[:, None] for n in QKV}
        block = block.with_kernels(jax.tree.map(jnp.float16, kernels))
        return block.replace(input_layernorm=block.input_layernorm * SIZES)

    return dataclasses.replace(float_model, layers=tuple(map(spike, float_model.layers)))


@pytest.fixture(scope="module")
def smoothed():
    return solver.solve(jnp.asarray(WEIGHT), solver.Statistics(X.T @ X), W4A4).weight


def test_a_layer_alone_carries_its_smoothing(smoothed):
    rough = solver.solve(jnp.asarray(WEIGHT), solver.Statistics(X.T @ X), W4A4, smooth=False).weight
    assert rough.smoothing is None and rough.format == smoothed.format == W4A4
    assert error(smoothed) < 0.2 < 0.5 * error(rough)
    assert np.linalg.norm(j4.dequantize(smoothed) - WEIGHT) < 0.12 * np.linalg.norm(WEIGHT)


def test_awq_clips_in_the_rotated_basis():
    found = awq.solve_alone(jnp.asarray(WEIGHT), X.T @ X, j4.Format(rotation=64), "layer")
    assert found.weight.format.rotation == 64 and error(found.weight) < 0.15


def test_a_merge_keeps_the_basis_and_the_update(smoothed):
    adapted = j4.add_lora(smoothed, rank=4)
    adapted = dataclasses.replace(adapted, b=jnp.float32(RANDOM.normal(0, 0.02, (4, 64))))
    merged, wanted = j4.merge_lora(adapted, X[:8]), j4.dequantize(adapted)
    assert merged.format == W4A4 and merged.smoothing is not None
    before, after = (np.abs(X[:8] @ (j4.dequantize(w) - wanted)).sum() for w in (smoothed, merged))
    assert after < 0.5 * before


def test_a_checkpoint_keeps_all_three(smoothed, tmp_path):
    j4.save({"kernel": smoothed}, tmp_path / "out")
    np.testing.assert_array_equal(
        j4.matmul(X, j4.load(tmp_path / "out")["kernel"]), j4.matmul(X, smoothed)
    )


def test_folded_smoothing_keeps_the_function_and_evens_the_inputs(spiked):
    block, x = jax.tree.map(jnp.float32, spiked.layers[0]), spiked.embed(TOKENS)
    folded, _ = folding.smoothed(block, x, block.kernels)
    wanted = passes.forward(block, x)
    np.testing.assert_allclose(passes.forward(folded, x), wanted, atol=1e-5 * np.abs(wanted).max())
    sizes = passes.traced(folded, x, folded.stages)[1]["q_proj"].std((0, 1))
    assert sizes.max() < 2 * np.median(sizes)


def test_sensitivity_follows_a_layers_scaled_outputs():
    gradients, factors = RANDOM.normal(size=(9, 2, 3)), RANDOM.uniform(0.5, 2, (2, 3))

    def of(gradients):
        return Sensitivity(np.einsum("tbi,tbj->bij", gradients, gradients), None, None)

    found = of(gradients).with_outputs_divided(factors.ravel())
    np.testing.assert_allclose(found.outputs, of(gradients * factors).outputs, rtol=1e-5)


@pytest.mark.slow
def test_a_whole_model(spiked):
    smooth, rough = (j4.calibrate(spiked, W4A4, smooth=choice) for choice in (None, False))
    kernel = smooth.layers[0].q_proj.kernel
    assert kernel.format == W4A4 and kernel.smoothing is None  # folded, so free
    assert j4.evaluate(smooth, TOKENS, spiked).kl < 0.5 * j4.evaluate(rough, TOKENS, spiked).kl


def test_the_command(float_folder, float_model, tmp_path, capsys):
    def quantize(*flags):
        arguments = ["quantize", str(float_folder), str(tmp_path / "out"), "--json", *flags]
        cli.app([*arguments, "--method", "nearest"], standalone_mode=False)

    for flags in (["--rotate", "--layout", "gptq"], ["--activations", "int8", "--layout", "dense"]):
        with pytest.raises(ValueError, match=f"cannot hold {flags[0]}"):
            quantize(*flags)
    quantize("--rotate", "--activations", "int4")
    assert json.loads(capsys.readouterr().out)["format"]["rotation"] == 64
    loaded = j4.load(tmp_path / "out")
    np.testing.assert_array_equal(loaded(TOKENS), j4.quantize(float_model, W4A4)(TOKENS))
    with pytest.raises(ValueError, match="q_proj"):
        j4.save(j4.with_activations(loaded, None), tmp_path / "gptq", layout="gptq")
