import json

import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.data.batches import Batches, pack_all
from jaxint4.data.examples import Example, split
from jaxint4.data.readers import read_rows
from jaxint4.generation.generate import encode_prompt
from jaxint4.models.files import Files

PAIRS = [("Say yes, now", 'é "yes"'), ("two\nlines", "1.50")]
CSV = 'prompt,completion\n"Say yes, now","é ""yes"""\n"two\nlines",1.50\n'
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]


def turns(*texts):
    roles = ("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def learned(example, tokenizer):
    return tokenizer.decode(example.tokens[example.mask], skip_special_tokens=False)


def with_template(model, template, **changes):
    files = model.files.with_json(
        "tokenizer_config.json",
        {"eos_token": "</s>", "bos_token": "<s>", "chat_template": template},
    )
    return j4.Tokenizer(Files(tuple((dict(files.contents) | changes).items())))


FILES = {
    "clean.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "titled.csv": "My data,\n,\n\n"
    + CSV.replace("prompt,completion", " Prompt , COMPLETION,")
    + ",\n",
    "semicolons.csv": 'sep=;\nn;prompt;completion\n1;Say yes, now;"é ""yes"""\n2;"two\nlines";1.50',
    "spreadsheet.txt": 'Prompt\tCompletion\r\nSay yes, now\t"é ""yes"""\r\n"two\nlines"\t1.50\r\n',
    "joined.csv": '\ufeff"prompt","completion"\n\ufeff' + CSV,
    "joined.jsonl": "".join("\ufeff" + lines([row]) for row in ROWS),
    "pairs.jsonl": "\n" + lines(ROWS).replace('"1.50"', "1.50") + "\n",
    "array.json": json.dumps(ROWS, indent=2),
    "chat.jsonl": lines({"messages": turns(*pair)} for pair in PAIRS),
    "alpaca.json": json.dumps([{"instruction": p, "input": "", "output": c} for p, c in PAIRS]),
    "shared.jsonl": lines(
        {"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": c}]}
        for p, c in PAIRS
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_reads_alike(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    rows = read_rows(tmp_path / name)
    assert [tuple(message["content"] for message in row.messages) for row in rows] == PAIRS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", lines(ROWS) + '\n{"prompt": "x"\n' + lines(ROWS), "line 4: bad JSON"),
        ("a.jsonl", lines([*ROWS, {"prompt": "x", "completion": None}]), "line 3: 'completion' is"),
        ("a.jsonl", lines([*ROWS, {"messages": turns("hi")}]), "line 3: no assistant"),
        ("a.jsonl", lines([{"messages": [{"role": "bot", "content": "x"}]}]), "line 1.*'bot'"),
        ("a.jsonl", "[1, 2]\n[3]", "line 1"),
        ("a.json", '[\n{"text": "a"},\n{"txet": "b"}\n]', "line 3.*'txet'"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: bad JSON"),
        ("a.csv", CSV + "a,b,c\n", "line 5: 3 cells"),
        ("a.csv", CSV + "a\n", "line 5: 'completion' is empty"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "line 5: a quote"),
        ("a.csv", "mr,ref\na,b\n", "'mr', 'ref'.*--prompt-column"),
        ("a.csv", "prompt,completion\n", "no examples"),
        ("a.csv", CSV.encode("cp1252"), "line 2.*UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "line 1.*UTF-8"),
        ("a.jsonl", '{"text": ' + "9" * 5000 + "}", "line 1: a number"),
        ("a.txt", lines(ROWS), "holds JSON"),
        ("a.txt", " \n", "no examples"),
        ("a.parquet", "PAR1", "must end in"),
    ],
)
def test_a_bad_row_names_its_line(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ValueError, match=message):
        read_rows(tmp_path / name)


def test_numbers_keep_their_meaning_outside_the_text(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"n": 3, "x": 0.5}], "weight": 0.0}
    (tmp_path / "a.jsonl").write_text(lines([{"messages": [*turns("Go"), call]}]))
    message = read_rows(tmp_path / "a.jsonl")[0].messages[1]
    assert json.dumps(message["tool_calls"]) == '[{"n": 3, "x": 0.5}]' and message["weight"] == 0


def test_prose_that_names_columns_is_still_prose(tmp_path):
    (tmp_path / "a.txt").write_text(text := "Question, answer, repeat\nand so on")
    assert read_rows(tmp_path / "a.txt")[0].text == text


def test_alpacas_input_and_named_columns():
    row = {"instruction": "Add", "input": "1 2", "output": 3}
    assert [m["content"] for m in read_rows([row])[0].messages] == ["Add\n\n1 2", "3"]
    assert [m["content"] for m in read_rows([row], "Input", "output")[0].messages] == ["1 2", "3"]


@pytest.mark.parametrize("has_template", [True, False])
def test_prompts_are_tokenized_as_generation_does_r23(int4_model, tokenizer, has_template):
    tokenizer = tokenizer if has_template else with_template(int4_model, None)
    (example,) = j4.read_examples([{"prompt": "Say yes", "completion": "yes"}], tokenizer)
    assert example.tokens[~example.mask].tolist() == encode_prompt(int4_model, tokenizer, "Say yes")
    assert example.tokens.tolist().count(1) == 1
    assert learned(example, tokenizer) == "yes</s>"


def test_only_the_assistants_turns_are_learned_r24(tokenizer):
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


def test_long_examples_are_counted_r25(tokenizer):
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
