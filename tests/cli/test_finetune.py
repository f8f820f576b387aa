import json
import shutil

import chex
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.core.adapters import without_lora

TOKENS = [[1, 5, 9]]
COLUMNS = "--prompt-column", "ask", "--completion-column", "say"


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "secret.csv"
    path.write_text("ask,say\n" + "".join(f"{i:02} private,It is {i:02}.\n" for i in range(40)))
    return path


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


def test_an_adapter_knows_its_base(float_folder, make_checkpoint, tmp_path):
    def nudge(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][0, 0] += 0.5

    base, adapter = shutil.copytree(float_folder, tmp_path / "base"), tmp_path / "adapter"
    rounded, other = j4.load(base, format=j4.NF4), make_checkpoint(nudge)
    model = j4.add_lora(rounded, 2, layers=["q_proj", "lm_head"])
    with pytest.raises(ValueError, match="does not give this model's base"):
        j4.save_adapter(model, adapter, other)
    j4.save_adapter(model, adapter, base)
    chex.assert_trees_all_equal(j4.load(adapter), model)
    assert j4.load(adapter, "bfloat16").dtype == "bfloat16"

    j4.save(rounded, tmp_path / "rounded")
    chex.assert_trees_all_equal(j4.load(tmp_path / "rounded", adapter=adapter), model)
    for location, fmt in ((other, None), (base, j4.INT4)):
        with pytest.raises(ValueError, match="not the base"):
            j4.load(location, format=fmt, adapter=adapter)
    shutil.rmtree(base)
    with pytest.raises(FileNotFoundError, match="has moved"):
        j4.load(adapter)
