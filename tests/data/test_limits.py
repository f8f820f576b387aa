import json
import tracemalloc

import pytest

from jaxint4.data.readers import csv_rows, iter_rows, json_rows, text_files

MOST = 4000


def read_rows(path):
    return list(iter_rows(path))


@pytest.fixture
def small_rows(monkeypatch):
    for module in (json_rows, csv_rows, text_files):
        monkeypatch.setattr(module, "MOST_ROW_CHARACTERS", MOST)


def write(path, texts):
    rows = [{"text": text} for text in texts]
    forms = {
        ".jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        ".json": json.dumps(rows),
        ".csv": "".join(f'"{text}"\n' for text in ["text", *texts]),
    }
    path.write_text(forms[path.suffix])
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_long_file_is_read_in_little_memory(tmp_path, small_rows, name):
    texts = [f"{i} " + "x" * (i * 37 % (MOST - 30)) + "." for i in range(1500)]
    path = write(tmp_path / name, texts)
    tracemalloc.start()
    try:
        assert all(row.text == text for row, text in zip(iter_rows(path), texts, strict=True))
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [MOST + 1, 50 * MOST])
@pytest.mark.parametrize(("name", "line"), [("a.jsonl", 3), ("a.json", 1), ("a.csv", 4)])
def test_a_row_past_the_limit(tmp_path, small_rows, name, line, size):
    with pytest.raises(ValueError, match=f"line {line}: the row is past the limit of 4,000"):
        read_rows(write(tmp_path / name, ["a", "b", "x" * size, "c"]))


@pytest.mark.parametrize(("name", "size"), [("a.jsonl", 8 << 30), ("a.txt", 256 << 20)])
def test_a_file_past_the_limit(tmp_path, name, size):
    with (tmp_path / name).open("w") as file:
        file.write("Text\n" * 4096)
        file.truncate(size + 1)
    with pytest.raises(ValueError, match=f"limit of {size >> 20:,} MiB"):
        read_rows(tmp_path / name)


@pytest.mark.parametrize("depth", [100, 1_000_000])
def test_nesting_past_the_limit(tmp_path, depth):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "b": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(ValueError, match="line 1: the row is nested more than 100 deep"):
        read_rows(tmp_path / "a.jsonl")


def test_columns_past_the_limit(tmp_path):
    (tmp_path / "a.csv").write_text("text," + ",".join(map(str, range(16_384))))
    with pytest.raises(ValueError, match="16,384 columns"):
        read_rows(tmp_path / "a.csv")
