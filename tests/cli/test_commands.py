import json
import os
import shutil
import subprocess
import sys

import pytest

import jaxint4 as j4


def test_quantize_then_summary(run, float_folder, tmp_path):
    flags = "--grid", "nf4", "--group-size", "-1", "--skip", "v_proj", "--int8-head", "--json"
    status, out, _ = run("quantize", float_folder, tmp_path, "--method=nearest", *flags)
    summary = json.loads(run("summary", tmp_path, "--json")[1])
    assert status == 0 and json.loads(out)["nbytes"] == summary["nbytes"]
    formats = [layer["format"] for layer in summary["layers"][:4]]
    assert formats == ["int8 symmetric, group 64", *["nf4, per channel"] * 2, "float16"]
    assert run("quantize", float_folder, tmp_path)[0] == 1
    assert run("quantize", float_folder, tmp_path, "--method=nearest", "--force")[0] == 0


@pytest.mark.slow
def test_a_calibration_is_compared_with_rounding_and_leaves_no_progress(
    run, float_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    flags = "--method=gptq", "--effort=0.05", "--int8-head", "--json"
    status, out, _ = run("quantize", float_folder, tmp_path / "out", *flags)
    assert status == 0 and json.loads(out)["kl"]["the model's own text"].keys() == {
        "gptq",
        "nearest",
    }
    assert j4.load(tmp_path / "out").embed_tokens.format.grid == "int8"
    assert not any((tmp_path / "jaxint4" / "unfinished").iterdir())


def test_force_never_replaces_the_input(run, float_folder, tmp_path):
    source, links = shutil.copytree(float_folder, tmp_path / "a"), tmp_path / "links"
    shutil.copytree(source, links, copy_function=os.symlink)
    for given in (source, links):
        status, _, err = run("quantize", given, source / ".." / "a", "--force")
        assert status == 1 and "holds the input" in err


def test_generate_in_a_new_process(float_folder, int4_model, tokenizer, tmp_path):
    j4.save(int4_model, tmp_path / "q")
    command = [sys.executable, "-m", "jaxint4.cli", "generate", tmp_path / "q", "Hi", "--json"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    out = subprocess.check_output([*command, "--max-new-tokens=9"], env=environment)
    assert [json.loads(out)["text"]] == j4.generate(int4_model, tokenizer, "Hi", 9)
    assert any((tmp_path / "jaxint4").iterdir())


def test_chat_remembers_until_cleared(run, float_folder):
    _, out, _ = run(
        "chat", float_folder, "--max-new-tokens=4", "--json", stdin="\ufeffa\r\n\na\n/clear\na\n"
    )
    first, second, third = map(json.loads, out.splitlines())
    assert second["prompt_tokens"] > first["prompt_tokens"] == third["prompt_tokens"]
    assert third["text"] == first["text"]


def test_evaluate_reads_text_as_windows_saves_it(run, float_folder, tmp_path):
    clean, notepad = tmp_path / "a.txt", tmp_path / "b.txt"
    clean.write_bytes(b"One line.\nAnother.")
    notepad.write_bytes(b"\xef\xbb\xbfOne line.\r\nAnother.")
    _, out, _ = run("evaluate", float_folder, clean, notepad, "--reference", float_folder, "--json")
    first, second = json.loads(out)
    assert first | {"file": str(notepad)} == second and first["kl"] == 0 and first["tokens"] == 18


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("generate", "x" * 500), "context holds 400"),
        (("generate", "Hi", "--temperature=-1"), "temperature"),
        (("generate", "\udcff"), "UTF-8"),
        (("evaluate", "absent.txt"), "absent.txt"),
        (("quantize", "out", "--skip=q_porj"), "matches nothing"),
        (("quantize", "out", "--layout=gguf"), "layout must be"),
        (("summary", "--context=999"), "context holds 400"),
    ],
)
def test_a_mistake_ends_in_one_line(run, float_folder, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = run(arguments[0], float_folder, *arguments[1:])
    assert (status, out) == (1, "") and not any(tmp_path.iterdir())
    assert err.splitlines()[-1].startswith("Error: ") and message in err.splitlines()[-1]
