import json

import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.calibration.text.corpus import check_data
from jaxint4.data.batches import Batches, pack_all
from jaxint4.data.encoding import Example
from jaxint4.data.examples import split
from jaxint4.generation.generate import encode_prompt
from jaxint4.models.files import Files


def turns(*texts):
    roles = ("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def learned(example, tokenizer):
    return tokenizer.decode(example.tokens[example.mask], skip_special_tokens=False)


def with_template(model, template, **changes):
    files = model.files.with_json(
        "tokenizer_config.json",
        {"eos_token": "</s>", "bos_token": "<s>", "chat_template": template},
    )
    return j4.Tokenizer(Files(tuple((dict(files.contents) | changes).items())))


@pytest.mark.parametrize("has_template", [True, False])
def test_prompts_are_tokenized_as_generation_does(int4_model, tokenizer, has_template):
    tokenizer = tokenizer if has_template else with_template(int4_model, None)
    (example,) = j4.read_examples([{"prompt": "Say yes", "completion": "yes"}], tokenizer)
    assert example.tokens[~example.mask].tolist() == encode_prompt(int4_model, tokenizer, "Say yes")
    assert example.tokens.tolist().count(1) == 1
    assert learned(example, tokenizer) == "yes</s>"


@pytest.mark.filterwarnings("ignore:The messages after the last answer")
def test_only_the_assistants_turns_are_learned(tokenizer):
    (example,) = j4.read_examples(
        [{"messages": turns("Say yes", "yes", "</s>", "no", "bye")}], tokenizer
    )
    assert learned(example, tokenizer) == "yes</s>no</s>"
    assert example.tokens.tolist().count(2) == 4


def test_a_template_that_rewrites_earlier_turns(int4_model):
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{% if loop.last and m.role == 'assistant' %}!"
        "{% endif %}{{ m.content }}</s>\n{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )
    tokenizer = with_template(int4_model, template)
    examples = j4.read_examples([{"messages": turns("1", "2", "3", "4")}], tokenizer)
    assert [learned(example, tokenizer) for example in examples] == ["!2</s>", "!4</s>"]


def test_a_token_that_spans_the_end_of_the_prompt(int4_model, tokenizer):
    codec = int4_model.files.json("tokenizer.json")
    codec["model"]["vocab"] |= {" ": 259, "y": 260, " y": 261}
    codec["model"]["merges"] = [[" ", "y"]]
    changes = {"tokenizer.json": json.dumps(codec).encode()}
    tokenizer = with_template(int4_model, tokenizer.chat_template, **changes)
    (example,) = j4.read_examples([{"messages": turns("Say", "yes")}], tokenizer)
    assert example.tokens[~example.mask].tolist() == tokenizer.encode_chat(turns("Say"))
    assert learned(example, tokenizer) == "yes</s>"


def test_long_examples_are_counted(tokenizer):
    rows = [
        {"prompt": p, "completion": c} for p, c in [("x" * 40, "a"), ("x", "a" * 40), ("x", "a")]
    ]
    with pytest.warns(UserWarning, match="1 were cut and 1 dropped"):
        examples = j4.read_examples(rows, tokenizer, max_length=32)
    assert [learned(example, tokenizer) for example in examples] == ["a" * 12, "a</s>"]
    with pytest.raises(ValueError, match="All 1 examples were dropped"):
        j4.read_examples(rows[:1], tokenizer, max_length=32)


def test_long_text_loses_nothing(tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text(text := "One line.\n\nAnd another." * 9)
    examples = j4.read_examples(tmp_path / "a.txt", tokenizer, max_length=32)
    assert "".join(learned(example, tokenizer) for example in examples) == text + "</s>"


def test_no_prompt_is_on_both_sides_of_a_split(tokenizer):
    rows = [{"prompt": str(i % 10), "completion": str(i)} for i in range(50)]
    training, held = split(j4.read_examples(rows, tokenizer), 12)
    assert (len(training), len(held)) == (40, 10)
    assert not {e.tokens[7] for e in training} & {e.tokens[7] for e in held}


def test_batches_hold_each_example_once_with_little_padding():
    sizes = np.random.default_rng(0).integers(30, 200, 1003)
    examples = [Example(np.full(n, i + 1, np.int32), np.ones(n, bool)) for i, n in enumerate(sizes)]
    for batches in (list(Batches(examples, 16)), pack_all(examples)):
        tokens = np.concatenate([batch["tokens"][0] for batch in batches])
        np.testing.assert_array_equal(np.bincount(tokens)[1:], sizes)
        assert sizes.sum() > 0.9 * len(tokens)
        assert len({batch["tokens"].shape for batch in batches}) <= 2
    short, long = (list(Batches(examples, steps=steps)) for steps in (3, 200))
    np.testing.assert_equal(short, long[:3])


def test_calibration_reads_the_tokens_that_training_does(int4_model, tokenizer):
    rows = [{"system": "Be brief", "messages": turns("Hi", "Yo")}, {"text": "Plain"}]
    examples = j4.read_examples(rows, tokenizer)
    wanted = np.concatenate([example.tokens for example in examples])
    for data in (rows, examples):
        np.testing.assert_array_equal(check_data(int4_model, data), wanted)
