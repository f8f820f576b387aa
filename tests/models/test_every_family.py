import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxint4 as j4
from jaxint4.calibration.networks import folding, passes
from jaxint4.calibration.networks.decoder import Decoder
from jaxint4.checkpoints.foreign.packed import why_no_experts
from jaxint4.generation.decoding import decode
from jaxint4.generation.prefill import prefill
from jaxint4.generation.sampling import Sampler
from jaxint4.models.families import FAMILIES
from tests.models.family_cases import TOKENS, write

EXPECTED = json.loads(Path(__file__).with_name("family_logits.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:.*takes sinks")


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_those_of_transformers(family, tmp_path):
    model = j4.load(write(family, tmp_path))
    np.testing.assert_allclose(model(TOKENS)[0, -1, :8], EXPECTED[family], atol=2e-4)
    model = model.at_length(TOKENS.size)
    last, _ = prefill(model, TOKENS, model.empty_cache(1, 128))
    np.testing.assert_allclose(model.logits(last)[0, :8], EXPECTED[family], atol=2e-4)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen2", "deepseek_v3", "qwen3_5_text"])
def test_folding_a_scale_at_each_site_keeps_the_function(family, tmp_path):
    folded = block = j4.load(write(family, tmp_path)).layers[0]
    for stage, site in (pair for pair in block.sites if pair[1].source):
        factors = np.random.default_rng(0).uniform(0.3, 3, site.inputs)
        folded, _ = folding.fold(folded, stage, site, folding.pooled(factors, site))
    assert not np.allclose(folded.down_proj.kernel, block.down_proj.kernel)
    x = jax.random.normal(jax.random.key(0), (1, 8, 64))
    np.testing.assert_allclose(passes.forward(folded, x), passes.forward(block, x), atol=1e-4)


def check_generation(model):
    """Decoding, batches, a `Memory` and packed rows all agree with one plain forward pass."""
    row, greedy = (np.arange(40) * 37 % 259).tolist(), Sampler()

    def check(prompts, memory=None):
        made = np.transpose(list(decode(model, prompts, 4, greedy, memory=memory))).tolist()
        for prompt, answer in zip(prompts, made, strict=True):
            logits = model([(prompt + answer + [0] * 48)[:48]])[0, len(prompt) - 1 :]
            chosen = logits[np.arange(4), np.array(answer)]
            np.testing.assert_allclose(chosen, logits[:4].max(1), atol=1e-3)
        return made

    check([row[:11], row[3:30]])
    [answer] = check([row[:30]], memory := j4.Memory())
    for prompt in (row[:30] + answer + row[:5], row[:25] + row[:9], row[:5] + row[:20]):
        check([prompt], memory)
    packed = model([row[:7] + row + [0]], np.r_[0:7, 0:41][None], np.r_[[5] * 7, [2] * 41][None])
    np.testing.assert_allclose(packed[:, 7:], model([row + [0] * 8])[:, :41], atol=1e-3)


def check_exports(model, adapted, folder):
    layouts = ["native", "dense"]
    layouts += [] if why_no_experts("gptq", model.config) else ["gptq"]
    for layout in layouts:
        j4.save(model, folder / layout, layout)
        np.testing.assert_allclose(j4.load(folder / layout)(TOKENS), model(TOKENS), atol=0.02)
    # Adapters multiply in bfloat16, whose rounding can send a token to another expert. So their
    # export is checked by its weights, to within the rounding of the factors.
    j4.save(adapted, folder / "peft", "peft")
    both = (jax.tree.leaves(j4.dequantize(x)) for x in (j4.load(folder / "peft"), adapted))
    for found, wanted in zip(*both, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-4)
    assert all(j4.summary(folder / layout).layers for layout in [*layouts, "peft"])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_does_everything(family, tmp_path):
    original = j4.load(write(family, tmp_path))
    check_generation(j4.load(tmp_path, format=j4.INT4))
    tokens, others = np.split(np.random.default_rng(0).integers(259, size=(40, 64)), [8])
    # A random model's own text repeats itself, so it is given other random tokens too.
    model = j4.calibrate(original, data=others, method="gptq", effort=8)
    ours, plain = (
        Decoder(x).distance(Decoder(original), tokens) for x in (model, j4.quantize(original))
    )
    assert ours < 0.95 * plain

    tuned = j4.Trainer(j4.add_lora(model, 4), optax.adam(4e-3)).fit([tokens] * 8)
    reports = []
    merged = j4.merge_lora(tuned, tokens, held_out=tokens, steps=0, report=reports.append)
    assert reports[0].gain_kept > 0.5  # of memorizing random tokens, which is hard to keep
    check_exports(merged, tuned, tmp_path)
