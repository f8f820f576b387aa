import copy
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.generation import decoding, prefill, states
from jaxint4.generation import generate as generation
from jaxint4.generation.generate import generate_tokens
from jaxint4.generation.prefill import Memory, chunk_sizes
from jaxint4.ops.attention import cache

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


def test_a_memory_recovers_from_nan(float_model, tokenizer):
    model, memory = float_model.untied(), Memory()
    model = dataclasses.replace(model, embed_tokens=model.embed_tokens.at[1].set(np.nan))
    with pytest.raises(ValueError, match="NaN"):
        continuations(model, tokenizer, [[*IDS[:30], 1]], 2, memory=memory)
    assert memory.cache == ()
    (new,) = continuations(model, tokenizer, [IDS[:5]], 2, memory=memory)
    assert is_greedy(model, IDS[:5], new)


def test_a_state_without_slots_is_copied_into_a_batch():
    ((state,),) = states.with_row(((jax.numpy.zeros((2, 3)),),), ((jax.numpy.ones((1, 3)),),), 1)
    assert state.tolist() == [[0, 0, 0], [1, 1, 1]]


@pytest.fixture
def fed(monkeypatch):
    """The shape of each set of tokens that the model reads outside the compiled step."""
    shapes, step = [], j4.Model.step

    def spy(model, tokens, *rest):
        if not isinstance(tokens, jax.core.Tracer):
            shapes.append(tokens.shape)
        return step(model, tokens, *rest)

    monkeypatch.setattr(j4.Model, "step", spy)
    return shapes


def test_a_batch_reads_no_padding_and_a_shared_start_once(int4_model, tokenizer, fed):
    prompts = [[*IDS[:256], 7], IDS[5:16], [*IDS[:256], 8]]
    for prompt, new in zip(prompts, continuations(int4_model, tokenizer, prompts, 3), strict=True):
        assert is_greedy(int4_model, prompt, new)
    assert sorted(fed) == [(1, 16)] * 3 + [(1, 256)]


def test_an_accelerator_reads_even_prompts_together(int4_model, tokenizer, fed, monkeypatch):
    monkeypatch.setattr(prefill, "is_compute_bound", lambda model: False)
    prompts = [IDS[:2], IDS[5:16], IDS[:15]]
    for prompt, new in zip(prompts, continuations(int4_model, tokenizer, prompts, 3), strict=True):
        assert is_greedy(int4_model, prompt, new)
    assert fed == [(3, 16)]


def test_finished_rows_leave_the_batch_and_change_no_sample(int4_model, tokenizer, fed):
    def sample(stops):
        prompts = [IDS[:2], IDS[5:16], IDS[:15]]
        tokens = list(generate_tokens(int4_model, tokenizer, prompts, 12, 1.0, stop_tokens=stops))
        return [[token for at, token in tokens if at == row] for row in range(3)]

    whole = sample(())
    stops = [next(t for t in whole[row] if t not in whole[1]) for row in (0, 2)]
    assert sample(stops)[1] == whole[1] and fed[-1] == (1, 1)


def test_the_cache_grows_with_the_answer(int4_model, tokenizer, monkeypatch):
    monkeypatch.setattr(cache, "_FEWEST_SLOTS", 128)
    monkeypatch.setattr(decoding, "_FIRST_ROOM", 0)
    memory = Memory()

    def abandoned_after(count):
        tokens = generate_tokens(
            int4_model, tokenizer, [IDS[:120]], 10**9, 0.0, stop_tokens=(), memory=memory
        )
        return [next(tokens)[1] for _ in range(count)]

    abandoned_after(1)
    assert memory.cache[0][0].slots == 128
    new = abandoned_after(21)
    assert memory.cache[0][0].slots == 256 and is_greedy(int4_model, IDS[:120], new)


def test_answers_that_overlap_can_share_a_memory(int4_model, float_model, tokenizer):
    memory = Memory()
    paused = generate_tokens(float_model, tokenizer, [IDS[:14]], 9, 0.0, memory=memory)
    first = next(paused)
    (new,) = continuations(int4_model, tokenizer, [IDS[:15]], 9, memory=memory)
    assert is_greedy(int4_model, IDS[:15], new)
    assert is_greedy(float_model, IDS[:14], [token for _, token in (first, *paused)])
    (new,) = continuations(int4_model, tokenizer, [IDS[:15]], 9, memory=memory)
    assert is_greedy(int4_model, IDS[:15], new)  # and not from the other model's cache


def test_bursts_change_no_sample_and_end_at_a_stop_token(int4_model, tokenizer, monkeypatch):
    def sample(stops=(), **options):
        found = generate_tokens(
            int4_model, tokenizer, [IDS[:9]], 20, 1.0, stop_tokens=stops, **options
        )
        return [token for _, token in found]

    whole, memory = sample(), Memory()
    assert sample([whole[10]], memory=memory) == whole[:10]
    assert memory.tokens == IDS[:9] + whole[:10]
    monkeypatch.setattr(decoding, "LONGEST_BURST", 1)
    assert sample() == whole


def test_a_long_prompt_does_not_lengthen_the_cache_of_short_ones():
    assert generation._batches([8000, 9, 300, 7, 5000, 8], 3) == [[3, 5, 1], [2], [4, 0]]


def test_threads_that_share_a_memory_get_the_right_answers(int4_model, tokenizer):
    prompts = [[IDS[:8] + IDS[at : at + 4]] for at in range(20, 60)]
    answer = functools.partial(continuations, int4_model, tokenizer, memory=Memory())
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(answer, prompts, [12] * 40))
    assert found == [continuations(int4_model, tokenizer, prompt, 12) for prompt in prompts]
