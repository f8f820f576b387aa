"""A sliding window's cache is a ring buffer, which must never change a result."""

import json

import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.generation import prefill
from jaxint4.generation.generate import generate_tokens

IDS = np.random.default_rng(0).integers(3, 259, 1500).tolist()


@pytest.fixture(scope="module")
def model(make_checkpoint):
    settings = {"model_type": "mistral", "sliding_window": 100, "max_position_embeddings": 2048}
    return j4.load(make_checkpoint(**settings))


def check(model, tokenizer, prompts, count, **options):
    """Compares generation with one pass that has no cache."""
    made = list(generate_tokens(model, tokenizer, prompts, count, 0.0, stop_tokens=(), **options))
    for row, prompt in enumerate(prompts):
        new = [token for at, token in made if at == row]
        whole = np.pad(prompt + new, (0, 1536 - len(prompt) - count))[None]
        assert np.argmax(model(whole)[0, len(prompt) - 1 :][:count], -1).tolist() == new


def test_a_cache_grows_into_a_ring_and_wraps(model, tokenizer):
    check(model, tokenizer, [IDS[:200]], 520, memory=(memory := j4.Memory()))
    assert memory.cache[0][0].slots == 640


@pytest.mark.parametrize("one_at_a_time", [True, False])
def test_padding_never_overwrites_a_shorter_prompt(model, tokenizer, monkeypatch, one_at_a_time):
    monkeypatch.setattr(prefill, "is_compute_bound", lambda _: one_at_a_time)
    check(model, tokenizer, [IDS[:1400], IDS[5:605]], 4)


def test_a_memory_goes_back_only_as_far_as_its_ring_reaches(model, tokenizer, monkeypatch):
    starts, read, memory = [], prefill.prefill, j4.Memory()
    monkeypatch.setattr(prefill, "prefill", lambda *x: starts.append(x[3]) or read(*x))
    for length in (1400, 1000, 600):
        check(model, tokenizer, [IDS[:length]], 3, memory=memory)
    assert starts == [0, 999, 0]


def test_a_long_call_through_the_cache_equals_one_without(model):
    np.testing.assert_allclose(model([IDS], cache="float32"), model([IDS]), atol=2e-4)


def test_gemma_3_1b_holds_32k_tokens_in_under_160_mb(tmp_path):
    config = {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
        "max_position_embeddings": 32768,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = j4.summary(tmp_path, context=32768, cache="bfloat16").cache_bytes
    assert found == (4 * 32768 + 22 * 1024) * 256 * 2 * 2 < 160e6
