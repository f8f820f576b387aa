import copy
import dataclasses

import jax
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.models.decoding import Memory, chunk_sizes
from jaxint4.models.generation import generate_tokens

IDS = np.random.default_rng(2).integers(3, 259, 400).tolist()


def continuations(model, tokenizer, prompts, count, **options):
    rows = [[] for _ in prompts]
    options = {"stop_tokens": ()} | options
    for row, token in generate_tokens(model, tokenizer, prompts, count, 0.0, **options):
        rows[row].append(token)
    return rows


def is_greedy(model, prompt, new):
    """Whether the model, run without a cache, picks the same tokens."""
    padded = [*prompt, *new] + [0] * (400 - len(prompt) - len(new))
    return np.argmax(model([padded])[0], -1)[len(prompt) - 1 :][: len(new)].tolist() == new


def test_a_ragged_batch_matches_each_prompt_without_a_cache(int4_model, tokenizer):
    prompts = [IDS[:2], IDS[5:16], IDS[:275]]
    for prompt, new in zip(prompts, continuations(int4_model, tokenizer, prompts, 20), strict=True):
        assert len(new) == 20 and is_greedy(int4_model, prompt, new)


def test_new_prompt_lengths_compile_nothing(int4_model, tokenizer, caplog):
    continuations(int4_model, tokenizer, [IDS[:330]], 3)
    with jax.log_compiles():
        for length in (1, 17, 50, 131, 300):
            continuations(int4_model, tokenizer, [IDS[:length]], length % 7 + 2)
    assert "Compiling" not in caplog.text


def test_chunks_cover_a_prompt_with_little_waste():
    assert all(n <= sum(chunk_sizes(n)) < max(n + 16, 4 * n / 3) for n in range(1, 1000))


def test_memory_reads_a_shared_start_once(int4_model, tokenizer, monkeypatch):
    memory, starts, step = Memory(), [], j4.Model.step
    (first,) = continuations(int4_model, tokenizer, [IDS[:30]], 6, memory=memory)
    monkeypatch.setattr(j4.Model, "step", lambda *a: starts.append(int(a[2][0, 0])) or step(*a))
    for prompt in (IDS[:30] + first + IDS[:4], IDS[:9] + IDS[50:55], IDS[:9]):
        (new,) = continuations(int4_model, tokenizer, [prompt], 6, memory=memory)
        assert is_greedy(int4_model, prompt, new)
    assert starts == [35, 9, 8]


def test_either_stop_token_ends_an_answer_also_after_export(int4_model, tokenizer, tmp_path):
    (new,) = continuations(int4_model, tokenizer, [IDS[:9]], 12)
    at = max(map(new.index, new))
    files = int4_model.files.with_json("generation_config.json", {"eos_token_id": [0, new[at]]})
    j4.save(dataclasses.replace(int4_model, files=files), tmp_path)
    assert continuations(j4.load(tmp_path), tokenizer, [IDS[:9]], 12, stop_tokens=None) == [
        new[:at]
    ]


@pytest.fixture
def spelled(tokenizer):
    """A tokenizer that decodes to ids, since a random model's bytes are seldom UTF-8."""
    tokenizer = copy.copy(tokenizer)
    tokenizer.decode_stream = lambda ids, context: (f"{token} " for token in ids)
    return tokenizer


def test_streaming_and_seeds(int4_model, spelled):
    def sample(seed):
        return j4.generate(int4_model, spelled, ["Hi"], 30, 1.0, seed=seed)[0]

    assert "".join(j4.stream(int4_model, spelled, "Hi", 30, 1.0)) == sample(0) != sample(1)


def test_answers_keep_the_order_of_prompts(int4_model, spelled):
    prompts = ["A longer prompt", "B", [{"role": "user", "content": "B"}]]
    answers = j4.generate(int4_model, spelled, prompts, 8, batch_size=1)
    assert answers == [j4.generate(int4_model, spelled, text, 8)[0] for text in (*prompts[:2], "B")]
    assert j4.generate(int4_model, spelled, "B", 8, chat=False) != answers[1:2]


def test_the_context_is_a_limit(int4_model, tokenizer):
    with pytest.raises(ValueError, match=r"prompt has 401 tokens.*holds 400"):
        j4.stream(int4_model, tokenizer, "x" * 400, chat=False)
    with pytest.warns(UserWarning, match="cut at the context"):
        assert len(continuations(int4_model, tokenizer, [IDS[:398]], 10**9)[0]) == 3


def test_nan_logits_are_an_error(int4_model, tokenizer):
    with pytest.raises(ValueError, match="NaN"):
        j4.generate(dataclasses.replace(int4_model, norm=int4_model.norm * np.nan), tokenizer, "Hi")
