import dataclasses
import json
import tracemalloc

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxint4 as j4
from jaxint4.data import windows
from jaxint4.models.files import Files

TOKENS = np.random.default_rng(0).integers(35, 130, 330)


def log_probs(model, windows, **options):
    logits = [np.asarray(model(np.array([w]), **options))[0, :-1] for w in windows]
    return log_softmax(np.vstack(logits), -1)


def test_matches_numpy_with_a_short_last_window(int4_model, float_model, tokenizer):
    windows = TOKENS[:200], TOKENS[200:]
    ours, theirs = (log_probs(model, windows) for model in (int4_model, float_model))
    targets = np.arange(328), np.hstack([window[1:] for window in windows])
    kl = (np.exp(theirs) * (theirs - ours)).sum(-1)
    expected = {
        "tokens": 328,
        "perplexity": np.exp(-ours[targets].mean()),
        "kl": kl.mean(),
        "top1_agreement": (ours.argmax(-1) == theirs.argmax(-1)).mean(),
        "reference_perplexity": np.exp(-theirs[targets].mean()),
    }
    found = j4.evaluate(int4_model, TOKENS, float_model, window=200)
    assert {key: getattr(found, key) for key in expected} == pytest.approx(expected, rel=1e-4)

    first = max([*range(1, 176), *range(200, 305)], key=lambda at: kl[at : at + 24].sum())
    start, peak = first + 1 + (first >= 199), first + kl[first : first + 24].argmax()
    worst, *others = found.worst
    assert (worst.start, worst.text) == (start, tokenizer.decode(TOKENS[start : start + 24]))
    assert (worst.kl, worst.worst_at) == (
        pytest.approx(kl[first : first + 24].mean(), 1e-4),
        peak - first,
    )
    assert worst.guess.token == ours[peak].argmax()
    assert worst.reference_guess.probability == pytest.approx(np.exp(theirs[peak].max()), 1e-4)
    assert [abs(x.start - start) >= 24 and x.kl <= worst.kl for x in others] == [True, True]


def test_windows_may_be_given(float_model):
    found = j4.evaluate(float_model, TOKENS[None, :200])
    assert found == j4.evaluate(float_model, TOKENS, window=200, max_tokens=200)
    assert found.kl is None and found.worst[0].perplexity > found.perplexity


def test_an_8_bit_cache_is_for_the_model_alone(float_model):
    ours, theirs = (log_probs(float_model, [TOKENS[:200]], cache=kind) for kind in ("int8", None))
    found = j4.evaluate(float_model, TOKENS[None, :200], float_model, cache="int8")
    assert found.kl == pytest.approx((np.exp(theirs) * (theirs - ours)).sum(-1).mean(), rel=0.01)


def test_every_window_of_a_file_has_the_start_token(float_model, tokenizer, tmp_path):
    text = "".join(f"{n} is {n * n:x}\n" for n in range(99))[:597]
    (path := tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    windows = [tokenizer.encode(text[at : at + 199]) for at in (0, 199, 398)]
    found = j4.evaluate(float_model, path, window=200)
    assert (found.tokens, found.perplexity) == (597, j4.evaluate(float_model, windows).perplexity)
    for passage in found.worst:
        assert text[passage.start :].startswith(passage.text)
        assert passage.line == 1 + text[: passage.start].count("\n")


def merging_tokenizer(float_folder):
    """It marks the start of a text, as SentencePiece does, and merges across spaces."""
    settings = json.loads((float_folder / "tokenizer.json").read_text())
    merges = [["a", "b"], ["ab", "ab"], ["b", "_"], ["_", "a"]]
    words = ["a", "b", "_", *map("".join, merges)]
    settings["model"]["vocab"] |= {word: 259 + index for index, word in enumerate(words)}
    settings["model"]["merges"] = merges
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "_"}
    steps = [{"type": "Prepend", "prepend": "_"}, space]
    settings["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return j4.Tokenizer(Files().with_json("tokenizer.json", settings))


def test_a_text_in_pieces_has_the_tokens_of_the_whole(float_folder, monkeypatch):
    monkeypatch.setattr(windows, "_PIECE", 600)
    tokenizer = merging_tokenizer(float_folder)
    text = "".join(np.random.default_rng(0).choice([*"aabb é\n"], 30_000))
    parts = list(
        windows.encode_pieces(tokenizer, (text[at : at + 77] for at in range(0, 30_000, 77)))
    )
    assert len(parts) > 40 and [1, *np.concatenate(parts)] == tokenizer.encode(text)


def test_reading_takes_no_more_memory_for_a_longer_file(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_PIECE", 2048)

    def peak(length):
        (path := tmp_path / "a.txt").write_text("word " * length)
        tracemalloc.start()
        parts = windows.encode_pieces(tokenizer, windows.open_text(path).read())
        assert sum(len(row) - 1 for row in windows.in_windows(parts, 512, [1], None)) == 5 * length
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(40_000) < 1.5 * peak(4_000)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([5], "two tokens"), ([5, 999], "vocabulary"), ("book.txt", "Path"), ([0.5, 1], "integers")],
)
def test_bad_tokens_are_refused(float_model, tokens, message):
    with pytest.raises((ValueError, TypeError), match=message):
        j4.evaluate(float_model, tokens)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b" \n", "empty"), (b"a" * 70_000 + b"\xe9", "UTF-8"), ("hi".encode("utf-16-le"), "null")],
    ids=["blank", "latin-1", "utf-16"],
)
def test_a_bad_file_is_refused(float_model, tmp_path, data, message):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        j4.evaluate(float_model, tmp_path / "a.txt")


def test_logits_that_are_not_finite_are_refused(float_model):
    broken = dataclasses.replace(float_model, norm=float_model.norm.at[3].set(np.nan))
    with pytest.raises(ValueError, match="NaN"):
        j4.evaluate(broken, TOKENS[None, :200])


@pytest.mark.parametrize("cache", [None, "float32"])
def test_rows_are_scored_as_training_scores_them(
    int4_model, float_model, tokenizer, tmp_path, cache
):
    said = ["Hi", "Hello, you", "And?", "Bye"]
    chat = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(said)]
    rows = [{"messages": chat}] + [
        {"prompt": f"{n}?", "completion": "ab" * n} for n in range(1, 20)
    ]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    examples = j4.read_examples(rows, tokenizer)
    losses = [
        -log_probs(int4_model, [np.pad(x, (0, 64 - len(x)))])[np.arange(len(x) - 1), x[1:]][
            mask[1:]
        ]
        for x, mask, _ in examples
    ]
    found = j4.evaluate(int4_model, path, float_model, cache=cache)
    assert found.tokens == sum(map(len, losses))
    assert np.log(found.perplexity) == pytest.approx(np.hstack(losses).mean(), rel=1e-4)
    assert j4.evaluate(int4_model, examples, float_model, cache=cache) == found
    assert all(set(passage.text.removesuffix("</s>")) == {"a", "b"} for passage in found.worst)


def test_rows_may_come_from_a_generator_and_count_their_tokens(float_model):
    row = {"prompt": "Hi", "completion": "Yo"}
    assert j4.evaluate(float_model, iter([row | {"tokens": 7}])) == j4.evaluate(float_model, [row])
