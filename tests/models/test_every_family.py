import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxint4 as j4
from jaxint4.calibration.networks import folding, passes
from jaxint4.generation.prefill import prefill
from jaxint4.models.families import FAMILIES
from tests.models.family_cases import TOKENS, write

EXPECTED = json.loads(Path(__file__).with_name("family_logits.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_transformers(family, tmp_path):
    model = j4.load(write(family, tmp_path))
    np.testing.assert_allclose(model(TOKENS)[0, -1, :8], EXPECTED[family], atol=2e-4)
    last, _ = prefill(model, TOKENS, model.empty_cache(1, 128))
    np.testing.assert_allclose(model.logits(last)[0, :8], EXPECTED[family], atol=2e-4)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen2"])
def test_folding_a_scale_at_each_site_keeps_the_function(family, tmp_path):
    folded = block = j4.load(write(family, tmp_path)).layers[0]
    for stage, site in block.sites:
        factors = np.random.default_rng(0).uniform(0.3, 3, site.inputs)
        folded, _ = folding.fold(folded, stage, site, folding.pooled(factors, site))
    assert not np.allclose(folded.o_proj.kernel, block.o_proj.kernel)
    x = jax.random.normal(jax.random.key(0), (1, 8, 64))
    np.testing.assert_allclose(passes.forward(folded, x), passes.forward(block, x), atol=1e-4)


@pytest.mark.parametrize("family", ["smollm3", "granite"])
def test_a_family_calibrates_trains_and_merges(family, tmp_path):
    original = j4.load(write(family, tmp_path))
    tokens = np.random.default_rng(0).integers(259, size=(8, 64))
    model = j4.calibrate(original, method="gptq", effort=8)
    ours, plain = (j4.evaluate(x, tokens, original).kl for x in (model, j4.quantize(original)))
    assert ours < 0.9 * plain

    tuned = j4.Trainer(j4.add_lora(model, 4), optax.adam(4e-3)).fit([tokens] * 8)
    reports = []
    j4.merge_lora(tuned, tokens, held_out=tokens, steps=0, report=reports.append)
    assert reports[0].gain_kept > 0.7
