"""An adapter finds its base, refuses any other, and does not tell where a local one lies."""

import json
import shutil

import chex
import huggingface_hub
import pytest

import jaxint4 as j4
from jaxint4.checkpoints.foreign import peft

pytestmark = pytest.mark.filterwarnings("ignore:vLLM")


def nudge(tensors):
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] += 0.5


def adapted(model):
    return j4.add_lora(model, 1, layers="0/q_proj")


def test_an_adapter_knows_its_base(float_folder, make_checkpoint, tmp_path):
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


WRITERS = {
    "native": lambda model, out, base, **options: j4.save_adapter(model, out, base, **options),
    "peft": lambda model, out, base, **options: j4.save(model, out, "peft", base=base, **options),
    "peft with its base": lambda model, out, base: j4.save(model, out, "peft"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_shared_folder_holds_no_local_path(float_folder, make_checkpoint, tmp_path, writer):
    base = shutil.copytree(float_folder, tmp_path / "private" / "base")
    model = adapted(j4.load(base))
    WRITERS[writer](model, tmp_path / "private" / "out", base)
    out = shutil.move(tmp_path / "private" / "out", tmp_path / "shared")
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        assert b"private" not in path.read_bytes() and bytes(tmp_path) not in path.read_bytes()

    chex.assert_trees_all_equal(j4.load(out).layers[1], model.layers[1])
    with pytest.raises(ValueError, match="not the base"):
        j4.load(make_checkpoint(nudge), adapter=out)
    shutil.move(base, tmp_path / "base")  # as on another machine, with the two side by side
    chex.assert_trees_all_equal(j4.load(out).layers[1], model.layers[1])


def test_a_peft_adapter_rounds_its_float_original_as_in_training(float_folder, tmp_path):
    j4.save(adapted(j4.load(float_folder, format=j4.NF4)), tmp_path, "peft")
    assert j4.load(float_folder, adapter=tmp_path).layers[1].q_proj.kernel.format == j4.NF4


@pytest.mark.parametrize("writer", ["native", "peft"])
def test_an_adapter_keeps_to_its_revision(make_checkpoint, tmp_path, monkeypatch, writer):
    old, new = make_checkpoint(), make_checkpoint(nudge)
    commits = {None: new, "v1": old, old.name: old, new.name: new}
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, **__: commits[revision]
    )
    model = adapted(j4.load("a/b", revision="v1"))
    WRITERS[writer](model, tmp_path, "a/b", revision="v1")
    chex.assert_trees_all_equal(j4.load(tmp_path).layers[1], model.layers[1])
    with pytest.raises(ValueError, match="not the base"):
        j4.load("a/b", adapter=tmp_path)
    with pytest.raises(ValueError, match="only a model on the hub has a revision"):
        j4.load(old, revision="v1")
    if writer == "peft":
        assert json.loads((tmp_path / peft.CONFIG).read_text())["revision"] == old.name
    else:
        assert json.loads((tmp_path / "jaxint4.json").read_text())["version"] == 3


@pytest.mark.parametrize("writer", ["native", "peft"])
def test_an_adapters_template_and_stop_tokens_win_everywhere(float_folder, tmp_path, writer):
    WRITERS[writer](adapted(j4.load(float_folder)), tmp_path, float_folder)
    (tmp_path / "chat_template.jinja").write_text(template := "{{ messages[0].content }}")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7]}')
    for tokenizer in (
        j4.load_tokenizer(tmp_path),
        j4.load_tokenizer(float_folder, adapter=tmp_path),
        j4.Tokenizer(j4.load(tmp_path).files),
        j4.Tokenizer(j4.load(float_folder, adapter=tmp_path).files),
    ):
        assert (tokenizer.chat_template, tokenizer.stop_ids) == (template, [2, 7])


def test_bases_of_one_name_and_the_same_weights_are_kept_apart(make_checkpoint, tmp_path):
    models = {}
    for theta in (10, 20):
        base = shutil.copytree(make_checkpoint(rope_theta=theta), tmp_path / str(theta) / "qwen")
        models[theta] = adapted(j4.load(base))
        j4.save_adapter(models[theta], tmp_path / f"adapter-{theta}", base)
    assert j4.load(tmp_path / "adapter-10").config == models[10].config != models[20].config


def test_an_adapter_named_like_its_base_is_not_taken_for_it(float_folder, tmp_path, monkeypatch):
    base = shutil.copytree(float_folder, tmp_path / "qwen")
    j4.save_adapter(adapted(j4.load(base)), adapter := tmp_path / "adapters" / "qwen", base)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.chdir(tmp_path)
    assert j4.load(adapter).layers[0].q_proj.kernel.rank == 1
