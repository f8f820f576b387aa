import itertools
import json

import numpy as np
import pytest

import jaxint4 as j4


def test_quantize_fits_the_layout_and_convert_keeps_weights_and_card(run, float_folder, tmp_path):
    gptq, awq, text = tmp_path / "gptq", tmp_path / "awq", tmp_path / "story.txt"
    status, _, err = run("quantize", float_folder, gptq, "--layout=gptq", "--method=nearest")
    assert status == 0 and "Warning" not in err
    text.write_text("Once upon a time")
    measure = "--text", text, "--reference", float_folder
    status, out, _ = run("convert", gptq, awq, "--layout=awq", *measure, "--json")
    card = json.loads(out)
    assert (status, card["base"], card["method"]) == (0, float_folder.name, "nearest")
    kl = card["quality"]["kl on 16 tokens of story.txt"]
    assert kl > 0 and f"story.txt: {kl:.4g}" in (awq / "README.md").read_text()
    wanted = j4.load(float_folder, format=j4.Format(group_size=32, symmetric=True))
    kernels = (model.layers[1].down_proj.kernel for model in (j4.load(awq), wanted))
    np.testing.assert_array_equal(*map(j4.dequantize, kernels))

    for arguments, message in [
        (("convert", gptq, tmp_path / "no", "--layout=bitsandbytes"), "native, gptq, awq"),
        (("convert", gptq, gptq, "--layout=awq", "--force"), "holds the input"),
        (("convert", gptq, awq, "--layout=awq"), "not empty"),
        (("quantize", float_folder, tmp_path / "no", "--layout=awq", "--grid=nf4"), "be int4"),
        (("quantize", float_folder, tmp_path / "no", "--layout=awq", "--int8-head"), "float embed"),
    ]:
        status, _, err = run(*arguments)
        assert status == 1 and message in err
    assert not (tmp_path / "no").exists()


@pytest.mark.slow
def test_an_nf4_fine_tune_merges_into_what_a_server_takes(run, float_folder, tmp_path):
    model = j4.add_lora(j4.load(float_folder, format=j4.NF4), 2, layers="q_proj")
    j4.save_adapter(model, tmp_path / "adapter", float_folder)
    out = tmp_path / "out"
    status, _, err = run("merge", tmp_path / "adapter", out, "--layout=gptq", "--method=nearest")
    assert status == 0 and "Warning" not in err
    merged = j4.load(out)
    assert {block.up_proj.kernel.format for block in merged.layers} == {j4.Format("int4", 32, True)}
    assert json.loads((out / "config.json").read_text())["dtype"] == "float16"
    assert "merged loss on" in (out / "README.md").read_text()
    fmt = merged.layers[0].up_proj.kernel.format
    solved = j4.merge_lora(model, format=fmt, windows=1, steps=0, report=None)
    for result, name in itertools.product((merged, solved), ("q_proj", "o_proj")):
        ours, wanted = (getattr(x.layers[1], name).kernel for x in (result, model))
        assert (ours.format, ours.dtype) == (fmt, np.float16)
        assert np.corrcoef(*(j4.dequantize(x).ravel() for x in (ours, wanted)))[0, 1] > 0.9


def test_an_adapter_for_peft_names_a_base_that_others_can_load(run, int4_model, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    j4.save(int4_model, base, "awq")
    j4.save_adapter(j4.add_lora(j4.load(base), 2, layers="q_proj"), tmp_path / "adapter", base)
    assert run("convert", tmp_path / "adapter", out, "--layout=peft")[0] == 0
    config = json.loads((out / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["target_modules"]) == ("base", ["q_proj"])
    assert not any(path.is_dir() for path in out.iterdir())


def test_mistakes_end_before_the_long_work(run, float_folder, tmp_path):
    (text := tmp_path / "a.txt").write_text("Some text.")
    for layout in ("awq", "peft"):
        status, _, err = run(
            "convert", float_folder, tmp_path / "b", "--layout", layout, "--text", text
        )
        assert status == 1 and f"The {layout} layout" in err and "Scoring" not in err
    status, _, err = run("generate", float_folder, "Hi", "--temperature=1", "--seed", 2**63)
    assert status == 2 and "--seed" in err
