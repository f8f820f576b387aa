import json
import shutil
import signal

import chex
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.core.trees.adapters import without_lora
from jaxint4.train.loop import Loop

TOKENS = [[1, 5, 9]]
COLUMNS = "--prompt-column", "ask", "--completion-column", "say"


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "secret.csv"
    path.write_text("ask,say\n" + "".join(f"{i:02} private,It is {i:02}.\n" for i in range(40)))
    return path


@pytest.mark.slow
def test_finetune_resume_and_merge(run, float_folder, data, tmp_path):
    def finetune(out, *flags):
        common = *COLUMNS, "--learning-rate", "1e-3", "--json"
        return run("finetune", float_folder, data, tmp_path / out, *common, *flags)

    status, out, _ = finetune("whole", "--steps", 6, "--merge", tmp_path / "merged")
    result = json.loads(out)
    assert status == 0 and (result["examples"], result["held_out"]) == (38, 2)
    assert result["held_out_loss"] < result["held_out_loss_before"]
    assert result["merge"]["gain_kept"] > 0.7
    assert j4.load(tmp_path / "merged").layers[0].q_proj.kernel.format == j4.NF4
    for path in filter(lambda path: path.is_file(), (tmp_path / "whole").rglob("*")):
        assert b"secret" not in path.read_bytes() and b"private" not in path.read_bytes()

    assert finetune("parts", "--steps", 3)[0] == 0
    assert "--resume" in finetune("parts", "--steps", 6)[2]
    assert "different learning rate" in finetune("parts", "--resume", "--learning-rate", 1)[2]
    assert finetune("parts", "--steps", 6, "--resume")[0] == 0
    model = j4.load(tmp_path / "whole")
    chex.assert_trees_all_equal(j4.load(tmp_path / "parts"), model)
    chex.assert_trees_all_equal(without_lora(model), j4.load(float_folder, format=j4.NF4))

    status, out, _ = run("merge", tmp_path / "whole", tmp_path / "dense", "--layout", "dense")
    assert status == 0 and "adapter" in out
    np.testing.assert_allclose(j4.load(tmp_path / "dense")(TOKENS), model(TOKENS), atol=0.05)
    assert "never replaced" in run("merge", tmp_path / "whole", float_folder, "--force")[2]
    assert (
        run("generate", float_folder, "Hi", "--adapter", tmp_path / "whole", "--max-new-tokens", 1)[
            0
        ]
        == 0
    )


def test_mistakes_stop_it_before_it_writes(run, float_folder, data, tmp_path):
    for flags, message in [
        ((), "--prompt-column"),
        ((*COLUMNS, "--max-length", 8), "dropped"),
        ((*COLUMNS, "--layers", "q_porj"), "q_proj"),
        ((*COLUMNS, "--merge", float_folder, "--force"), "never replaced"),
    ]:
        status, _, error = run("finetune", float_folder, data, tmp_path / "out", *flags)
        assert status == 1 and message in error
        assert not (tmp_path / "out").exists()


def test_a_url_is_refused_before_the_work(run, float_folder, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (
        ("finetune", float_folder, data, "gs://bucket/a", *COLUMNS),
        ("finetune", float_folder, data, "out", "--merge", "s3://bucket/a", *COLUMNS),
        ("quantize", float_folder, "gs://bucket/a"),
        ("merge", float_folder, "gs://bucket/a"),
        ("convert", float_folder, "gs://bucket/a", "--layout=dense"),
    ):
        status, _, error = run(*command)
        assert status == 1 and "is a URL" in error and "Loading" not in error
    assert list(tmp_path.iterdir()) == [data]


def test_resume_never_replaces_a_model(run, float_folder, data, tmp_path):
    out = shutil.copytree(float_folder, tmp_path / "out")
    for name in ("checkpoints/other", ".jaxint4-run"):  # even beside a run of ours
        (out / name).mkdir(parents=True)
        status, _, error = run("finetune", float_folder, data, out, *COLUMNS, "--resume")
        assert status == 1 and "not empty" in error and (out / "model.safetensors").exists()


def test_an_interrupted_new_run_leaves_no_old_adapter(
    run, float_folder, data, tmp_path, monkeypatch
):
    out, step = tmp_path / "out", Loop._step
    old = j4.add_lora(j4.load(float_folder), 1, layers="0/q_proj")
    j4.save_adapter(old, out, float_folder)

    def interrupted(loop, now, window):
        loop.signals[:] = [signal.SIGURG] * (now.step == 1)  # which does nothing when delivered
        return step(loop, now, window)

    monkeypatch.setattr(Loop, "_step", interrupted)
    status, _, error = run("finetune", float_folder, data, out, *COLUMNS, "--force", "--held-out=0")
    assert status == 130 and "step-1" in error
    kernel = j4.load(out).layers[0].q_proj.kernel
    assert kernel.rank == 16 and np.abs(kernel.b).max() > 0


def test_preview_marks_what_is_learned(run, float_folder, tmp_path):
    rows = [
        {"prompt": "Say \x1b⟦", "completion": "é", "hint": "x"},
        {"prompt": "b", "completion": "c"},
    ]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    status, out, error = run("preview", float_folder, path, "--rows=1")
    assert status == 0 and "'hint' is not used" in error
    assert "line 1: 30 tokens, 3 learned\n" in out and "line 2" not in out
    assert "<s>user: Say \\x1b\\u27e6</s>assistant: ⟦é</s>⟧\n\n2 examples" in out
    last = json.loads(run("preview", float_folder, path, "--json")[1])["shown"][1]
    assert last["parts"][1] == {"text": "c</s>", "learned": True} and sum(last["mask"]) == 2
