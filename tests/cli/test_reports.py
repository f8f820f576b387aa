import json

import pytest

import jaxint4 as j4


@pytest.fixture(scope="module")
def int4_folder(int4_model, tmp_path_factory):
    j4.save(int4_model, folder := tmp_path_factory.mktemp("int4"))
    return folder


def test_summary_plans_from_a_config(run, float_folder, int4_model, tmp_path):
    config = json.loads((float_folder / "config.json").read_text()) | {"dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = "--grid=int4", "--context=99", "--batch=2", "--cache=int8", "--rank=4", "--json"
    report = tmp_path / "a.html"
    found = json.loads(run("summary", tmp_path / "config.json", *flags, "--report", report)[1])
    expected = j4.summary(j4.add_lora(int4_model, 4), context=99, batch=2, cache="int8")
    assert (found["nbytes"], found["cache_bytes"]) == (expected.nbytes, expected.cache_bytes)
    assert found["diagnosis"] is None and "No weights were read" in report.read_text()
    assert str(tmp_path) not in report.read_text()
    status, _, err = run("summary", tmp_path, "--report", report)
    assert status == 1 and "--force" in err


def test_a_report_compares_with_the_reference(run, int4_folder, float_folder, tmp_path):
    (text := tmp_path / "a.txt").write_text("A private sentence. " * 60)
    flags = "--reference", float_folder, "--text", text, "--json"
    found = json.loads(run("summary", int4_folder, "--report", tmp_path / "a.html", *flags)[1])
    page, worst = (tmp_path / "a.html").read_text(), found["diagnosis"]["layers"][0]
    assert worst["measured"] > 0 and f"<code>{worst['name'][:-7]}</code> hurts most" in page
    assert "private" not in page and page.count("<img") == 9


def test_evaluate_gives_the_same_for_each_way_of_saving_questions(run, float_folder, tmp_path):
    files = {
        "a.jsonl": '{"prompt": "2+2?", "answer": 4}\n{"prompt": "Say a;b", "answer": "a;b"}\n',
        "b.CSV": '\ufeffQuiz\r\n\r\nQuestion;Answer\r\n2+2?;4\r\n;\r\n"Say a;b";"a;b"\r\n',
        "c.tsv": "prompt\tcompletion\n2+2?\t4\nSay a;b\ta;b\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    paths = [tmp_path / name for name in files]
    flags = "--reference", float_folder, "--max-new-tokens=2", "--json"
    first, *others = (
        row | {"file": ""} for row in json.loads(run("evaluate", float_folder, *paths, *flags)[1])
    )
    assert others == [first, first] and first["accuracy"]["same_answer"] == 1
    assert [answer["expected"] for answer in first["accuracy"]["answers"]] == ["4", "a;b"]


def test_passages_cannot_drive_the_terminal(run, int4_folder, float_folder, tmp_path):
    (path := tmp_path / "a.txt").write_text("\x1b[2J\u202e[b]\n" * 12)
    status, out, _ = run("evaluate", int4_folder, path, "--reference", float_folder)
    assert status == 0 and "\\x1b" in out and "\x1b" not in out and "\u202e" not in out
    assert out.count("the model expects") == 3


def test_bad_questions_stop_before_any_scoring(run, float_folder, tmp_path):
    (path := tmp_path / "a.csv").write_text("q,a\nHi,Yo\n")
    status, _, err = run("evaluate", float_folder, path)
    assert status == 1 and "--as-text" in err and "Scoring" not in err


def test_a_report_finds_the_float_original(run, int4_folder, float_model, tmp_path, monkeypatch):
    status, _, err = run(
        "summary", int4_folder, "--report", tmp_path / "a.html", "--reference", int4_folder
    )
    assert status == 1 and "--reference is the float original" in err

    def stop(model, reference, *_, **__):
        raise ValueError(
            f"{model.layers[0].q_proj.kernel} {reference.layers[0].q_proj.kernel.dtype}"
        )

    monkeypatch.setattr("jaxint4.reports.diagnosis.api.diagnose", stop)
    j4.save(j4.add_lora(float_model, 1, layers="q_proj"), tmp_path / "peft", "peft")
    err = run("summary", tmp_path / "peft", "--report", tmp_path / "a.html")[2]
    assert err.endswith("int4 asymmetric, group 64) float16\n")


def test_evaluate_leaves_out_a_row_that_training_would(run, float_folder, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"prompt,completion\nHi,Yo\n{'long ' * 99},No\n")
    status, out, err = run("evaluate", float_folder, path, "--max-new-tokens=2", "--json")
    assert status == 0 and json.loads(out)[0]["tokens"] == 3
    assert "Exact match leaves out 1 rows" in err
