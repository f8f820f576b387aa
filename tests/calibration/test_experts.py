import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.calibration.networks import experts
from jaxint4.calibration.networks.decoder import Decoder
from jaxint4.calibration.solver.gptq import solve
from jaxint4.calibration.tuning import tune
from tests.models.family_cases import write

TOKENS = np.random.default_rng(0).integers(259, size=(8, 64))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return j4.load(write("granitemoe", tmp_path_factory.mktemp("experts")))


def test_an_expert_that_saw_few_tokens_is_no_worse_than_rounding(model):
    """The first three experts see 0, 3 and 20 tokens, and all are scored on new ones."""
    block, rng = model.layers[0], np.random.default_rng(0)
    stage, mixing = (
        block.stages[1],
        rng.normal(size=(64, 64)) * np.geomspace(0.3, 0.03, 64)[:, None],
    )
    x, unseen = jnp.asarray(rng.normal(size=(2, 1000, 64)) @ mixing, jnp.float32)
    chosen, ones = np.repeat([1, 2, 3], [3, 20, 977])[:, None], jnp.ones((1000, 1))
    seen = experts.Seen(x, x, chosen, ones, 0 * ones, ones[:, 0])
    found = experts.solve(stage, block, seen, lambda _, __, w, known: solve(w, known, j4.INT4))

    def outputs(one):
        choices = (jnp.full((1000, 1), expert) for expert in range(4))
        return np.stack([stage.mix(one.weights, unseen, choice, ones) for choice in choices])

    solved = block.with_kernels({name: one.weight for name, one in found.items()})
    ours, plain = (
        ((outputs(b) - outputs(block)) ** 2).sum((1, 2)) for b in (solved, j4.quantize(block))
    )
    assert (ours < plain).all()


def test_routers_stay_float_and_unadapted(model):
    block = j4.add_lora(j4.quantize(model)).layers[0]
    assert isinstance(block.router, jax.Array)
    assert block.experts_down_proj.kernel.a.shape == (4, 32, 16)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"bits": 5.0}, {"method": "awq"}])
def test_other_methods_beat_rounding(model, options):
    calibrated = j4.calibrate(model, effort=8, **options)
    ours, plain = (j4.evaluate(x, TOKENS, model).kl for x in (calibrated, j4.quantize(model)))
    assert ours < plain


@pytest.mark.slow
def test_diagnosis_finds_a_damaged_stack_and_tuning_repairs_it(model):
    rounded = j4.quantize(model)
    stack = rounded.layers[1].experts_down_proj.kernel
    spoilt = dataclasses.replace(stack, scales=stack.scales * 1.6)
    blocks = rounded.layers[0], rounded.layers[1].with_kernels({"experts_down_proj": spoilt})
    layers = j4.diagnose(rounded.with_blocks(blocks), model, tokens=TOKENS).layers
    worst, *others = (layer for layer in layers if "experts" in layer.name)
    assert worst.name == "layers/1/experts_down_proj/kernel"
    assert all(0.5 < x.estimate / x.measured < 2 for x in (worst, others[0]))

    student, teacher = Decoder(rounded.with_blocks(blocks)), Decoder(rounded)
    tuned = tune(student, teacher, TOKENS, 0.05, lambda *_: None).tree.layers[1]
    assert np.median(np.float32(tuned.experts_down_proj.kernel.scales / spoilt.scales)) < 0.95
