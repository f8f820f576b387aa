import json

import numpy as np
import pytest

from jaxint4.data.readers import holds_rows, iter_rows

PAIRS = [("Say yes, now", 'é "yes"'), ("two\nlines", "1.50")]
CSV = 'prompt,completion\n"Say yes, now","é ""yes"""\n"two\nlines",1.50\n'
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]


def turns(*texts):
    roles = ("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read_rows(*args):
    return list(iter_rows(*args))


def contents(*args):
    return [
        row.text or [message["content"] for message in row.messages] for row in read_rows(*args)
    ]


FILES = {
    "clean.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "titled.csv": "My data,\n,\n\n"
    + CSV.replace("prompt,completion", " Prompt , COMPLETION,")
    + ",\n",
    "semicolons.csv": 'sep=;\nn;prompt;completion\n1;Say yes, now;"é ""yes"""\n2;"two\nlines";1.50',
    "spreadsheet.txt": 'Prompt\tCompletion\r\nSay yes, now\t"é ""yes"""\r\n"two\nlines"\t1.50\r\n',
    "typed.csv": 'prompt, completion\n"Say yes, now", "é ""yes"""\n"two\nlines", 1.50\n',
    "commented.csv": "# made by a, b, c\n" + CSV,
    "described.csv": "Source:,Survey\nYear:,2026\n\n" + CSV,
    "titled.txt": 'My data\nprompt\tcompletion\nSay yes, now\t"é ""yes"""\n"two\nlines"\t1.50\n',
    "messages.csv": "messages\n"
    + "".join('"' + json.dumps(turns(*pair)).replace('"', '""') + '"\n' for pair in PAIRS),
    "turns.csv": "prompt,completion\n"
    + "".join(
        ",".join('"' + json.dumps([turn]).replace('"', '""') + '"' for turn in turns(*pair)) + "\n"
        for pair in PAIRS
    ),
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


@pytest.mark.filterwarnings("ignore:.*the lines above it are skipped")
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_every_form_reads_alike(tmp_path, name, encoding):
    mark = "" if encoding == "utf-8" else "\ufeff"
    (tmp_path / name).write_bytes((mark + FILES[name]).encode(encoding))
    rows = read_rows(tmp_path / name)
    assert [tuple(message["content"] for message in row.messages) for row in rows] == PAIRS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", lines(ROWS) + '\n{"prompt": "x"\n' + lines(ROWS), "line 4: bad JSON"),
        ("a.jsonl", lines([*ROWS, {"prompt": "x", "completion": None}]), "line 3: 'completion' is"),
        ("a.jsonl", lines([*ROWS, {"messages": turns("hi")}]), "line 3: no assistant"),
        (
            "a.jsonl",
            lines([{"messages": [{"role": "asistant", "content": "x"}]}]),
            "line 1.*'asistant'",
        ),
        ("a.jsonl", "[1, 2]\n[3]", "line 1"),
        ("a.json", '[\n{"text": "a"},\n{"txet": "b"}\n]', "line 3.*'txet'"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: bad JSON"),
        ("a.csv", CSV + "a,b,c\n", "line 5: 3 cells"),
        ("a.csv", CSV + "a\n", "line 5: 'completion' is empty"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "line 5: a quote"),
        ("a.csv", "mr,ref\na,b\n", "'mr', 'ref'.*--prompt-column"),
        ("a.csv", "prompt,completion\n", "no examples"),
        ("a.csv", CSV.encode("cp1252"), "line 2.*UTF-8"),
        ("a.csv", CSV.encode("utf-16-le"), "line 1.*UTF-8"),
        ("a.csv", CSV.encode("utf-16")[:-1], "UTF-8"),
        ("a.csv", "id,user,bot,type\n1,hi,yo,text\n2,a,b,image\n", "line 1.*'user'.*If line 2"),
        ("a.csv", "id,user,bot,type\n\n1,hi,yo,text\n2,a,b,image\n", "line 1.*'user'"),
        ("a.csv", "kind,other\nquestion,answer\nx,y\n", "line 1.*'kind'"),
        ("a.csv", "#,word,meaning\n1,text,writing\n", "line 1.*'word'"),
        ("a.csv", "prompt,completion\n\"[{'role': 'user'}]\",a\n", "line 2.*not JSON"),
        ("a.json", '[{"text": "a"}, {"txet": "b"}]', "line 1, item 2"),
        ("a.csv", "word\ncat\ntext\ndog\n", "line 1.*'word'"),
        ("a.csv", "a,b\n1,x;text\n2,y\n", "line 1.*'a'"),
        ("a.tsv", 'prompt\tcompletion\nHe said\t"wait\nShe said\tno"\n', "line 2.*further rows"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: two fields are named 'text'"),
        ("a.jsonl", '{"text": ' + "9" * 5000 + "}", "line 1: a number"),
        ("a.txt", lines(ROWS), "holds JSON"),
        ("a.txt", " \n", "no examples"),
        ("a.xlsx", "PK", "must end in"),
    ],
)
def test_a_bad_row_names_its_line(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ValueError, match=message):
        read_rows(tmp_path / name)


def test_numbers_keep_their_meaning_outside_the_text(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"n": 3, "x": 0.5}}]}
    (tmp_path / "a.jsonl").write_text(lines([{"messages": [*turns("Go"), call]}]))
    message = read_rows(tmp_path / "a.jsonl")[0].messages[1]
    assert json.dumps(message["tool_calls"][0]["function"]["arguments"]) == '{"n": 3, "x": 0.5}'


@pytest.mark.parametrize(
    "text",
    ["Question, answer, repeat\nand so on", "|question|answer|\n|-|-|\n|a|b|", "A\n\ninput,output"],
)
def test_prose_that_names_columns_is_still_prose(tmp_path, text):
    (path := tmp_path / "a.txt").write_text(text)
    assert not holds_rows(path) and contents(path) == [text]


def test_cells_are_never_trimmed_or_taken_for_a_header(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        'prompt,completion\n"def f():","    return 1\n"\nif x: ,  y\nPrompt,Completion\n'
    )
    wanted = [["def f():", "    return 1\n"], ["if x: ", "  y"], ["Prompt", "Completion"]]
    assert contents(path) == wanted
    path.write_text("text\na\ntext\n")
    assert contents(path) == ["a", "text"]


def test_joined_files_repeat_their_header(tmp_path):
    (path := tmp_path / "a.csv").write_text(f"\ufeff{CSV}\ufeff{CSV}")
    with pytest.warns(UserWarning, match="repeats its header"):
        assert contents(path) == [*map(list, PAIRS)] * 2


def called(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*turns("Go"), {"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize("kind", ["parquet", "pandas", "arrow", "batch", "datasets", "streamed"])
def test_a_table_gives_the_rows_that_it_was_made_of(tmp_path, kind):
    """Its columns fill in each other's fields with nulls, down to a call's arguments."""
    pandas, parquet = pytest.importorskip("pandas"), pytest.importorskip("pyarrow.parquet")
    rows = [called(port="Leith"), called(day=2), {"messages": turns("Hi", "Yo")}, *ROWS]
    pandas.DataFrame(rows).to_parquet(path := tmp_path / "a.parquet")
    if kind in ("datasets", "streamed"):
        table = pytest.importorskip("datasets").Dataset(parquet.read_table(path))
        table = table.to_iterable_dataset() if kind == "streamed" else table.with_format("arrow")
    elif kind == "batch":
        (table,) = parquet.read_table(path).to_batches()
    else:
        table = {"pandas": pandas.read_parquet, "arrow": parquet.read_table}.get(kind, str)(path)
    assert [x.conversation for x in read_rows(table)] == [x.conversation for x in read_rows(rows)]


def test_a_bad_table_is_named(tmp_path):
    pandas = pytest.importorskip("pandas")
    with pytest.raises(ValueError, match="Two columns are named 'text'"):
        read_rows(pandas.DataFrame([["a", "b"]], columns=["text", "text"]))
    with pytest.raises(ValueError, match="row 2: 'completion' is empty"):
        read_rows(pandas.DataFrame({"prompt": ["a", "b"], "completion": ["c", pandas.NA]}))
    (tmp_path / "a.parquet").write_text("PAR1")
    with pytest.raises(ValueError, match="cannot be read as Parquet"):
        read_rows(tmp_path / "a.parquet")


def test_alpacas_input_and_named_columns():
    row = {"instruction": "Add", "input": "1 2", "output": 3}
    assert [m["content"] for m in read_rows([row])[0].messages] == ["Add\n\n1 2", "3"]
    assert [m["content"] for m in read_rows([row], "Input", "output")[0].messages] == ["1 2", "3"]


def test_lines_above_the_header_are_named(tmp_path):
    (path := tmp_path / "a.csv").write_text("Source:,Survey\n\n" + CSV)
    with pytest.warns(UserWarning, match="line 3 is the header"):
        assert len(read_rows(path)) == 2


def test_rows_may_hold_numpy_values():
    rows = [{"messages": np.array(turns("a", "b"))}, {"prompt": "a", "completion": np.int64(3)}]
    assert contents(rows) == [["a", "b"], ["a", "3"]]
