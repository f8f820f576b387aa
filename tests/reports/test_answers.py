import dataclasses

import pytest

import jaxint4 as j4
from jaxint4.reports.evaluation import answers
from jaxint4.reports.evaluation.answers import exact_match


def scripted(monkeypatch, replies):
    """Each model answers from its own table."""
    monkeypatch.setattr(
        answers, "generate", lambda model, _, asked, *__, **___: [replies[model][p] for p in asked]
    )


def test_counts_what_generation_gives(int4_model, float_model, tokenizer):
    prompts = ["The longest one", "Hi", "Middle"]
    said = j4.generate(float_model, tokenizer, prompts, 3)
    found = exact_match(float_model, prompts, [said[0], "never", said[2]], max_new_tokens=3)
    assert (found.prompts, found.exact_match, found.same_answer) == (3, 2 / 3, None)
    assert [answer.prompt for answer in found.answers] == prompts


def test_compares_with_the_reference(int4_model, float_model, monkeypatch):
    right = {"France?": "Paris", "2+3?": "5", "0-5?": "-5", "日本?": "東京"}
    ours = {"France?": ' "PARIS".', "2+3?": "15", "0-5?": "5", "日本?": "首都は東京です。"}
    theirs = ours | {"2+3?": "It is 5.", "0-5?": "-5"}
    scripted(monkeypatch, {int4_model: ours, float_model: theirs})
    found = exact_match(int4_model, [*right], [*right.values()], float_model)
    assert dataclasses.astuple(found)[:6] == (4, 0.25, 0.5, 0.5, 0.5, 1.0)
    assert [answer.is_lost for answer in found.answers] == [False, True, True, False]


def test_a_model_without_a_template_ends_its_answer_with_the_line(float_model, monkeypatch):
    base = dataclasses.replace(
        float_model, files=float_model.files.with_json("tokenizer_config.json", {})
    )
    replies = {"1+1=": "\n2\n2+2=4"}
    scripted(monkeypatch, {base: replies, float_model: replies})
    assert [exact_match(m, ["1+1="], ["2"]).exact_match for m in (base, float_model)] == [1, 0]


@pytest.mark.parametrize(
    ("prompts", "right", "message"),
    [(["a"], [], "0 answers"), (["a"], [" "], "empty"), (["a" * 500], ["b"], "context")],
)
def test_bad_questions_are_refused(float_model, prompts, right, message):
    with pytest.raises(ValueError, match=message):
        exact_match(float_model, prompts, right)
