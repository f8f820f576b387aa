import io
import json
import sys

import jax
import pytest

from jaxint4.cli import console, options


def test_json_stays_json_when_a_figure_is_not_finite(capsys):
    console.show_json({"kl": [float("nan"), float("inf"), 0.5]})
    assert json.loads(capsys.readouterr().out) == {"kl": [None, None, 0.5]}


@pytest.mark.parametrize(
    "error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 GB\nmore")]
)
def test_running_out_of_memory_is_one_line(run, float_folder, tmp_path, monkeypatch, error):
    def load(*_, **__):
        raise error

    monkeypatch.setattr(options, "load", load)
    status, _, err = run("convert", float_folder, tmp_path, "--layout=dense")
    assert status == 1 and err.splitlines()[-1].startswith("Error: There is not enough memory.")


def test_a_traceback_is_shown_on_request(run, float_folder, monkeypatch):
    monkeypatch.setenv("JAXINT4_TRACEBACK", "1")
    with pytest.raises(ValueError, match="temperature"):
        run("generate", float_folder, "Hi", "--temperature=-1")


def test_a_result_survives_a_pipe_that_is_not_utf8(run, float_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run("convert", float_folder, tmp_path / "é", "--layout=dense")[0] == 0
    assert pipe.buffer.getvalue().endswith(rb"\xe9 (dense)" + b"\n")
