import json
import weakref

import chex
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxint4 as j4
from jaxint4.checkpoints.files import shards, tensors

UP = "model.layers.1.mlp.up_proj.weight"


def test_quantizing_while_loading_equals_quantizing_afterwards(float_folder, float_model):
    skip = ["layers/0", "*/down_proj/*"]
    model = j4.load(float_folder, format=j4.NF4, skip=skip)
    jax.tree.map(np.testing.assert_array_equal, model, j4.quantize(float_model, j4.NF4, skip=skip))


def test_quantizing_while_loading_holds_one_float_layer_at_a_time(float_folder, monkeypatch):
    held, counts, allocate = [], [], tensors.aligned_empty

    def watch(shape, dtype):
        counts.append(sum(memory() is not None for memory in held))
        tensor = allocate(shape, dtype)
        if len(shape) == 2 and shape != (259, 64):  # the embedding stays
            held.append(weakref.ref(tensor.base))
        return tensor

    monkeypatch.setattr(tensors, "aligned_empty", watch)
    j4.load(float_folder, format=j4.INT4)
    assert len(held) == 14 and max(counts) <= 1


def test_the_head_is_never_widened(float_folder):
    model = j4.load(float_folder, jnp.float32)
    assert (model.head.dtype, model.layers[0].q_proj.kernel.dtype) == (jnp.float16, jnp.float32)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(UP), f"lacks.*{UP}"),
        (lambda t: t.update({UP: t[UP][:5]}), rf"{UP} has shape \(5, 64\)"),
        (lambda t: t.update({UP: t[UP].astype(np.int8)}), "type I8"),
        (lambda t: t.update({UP.replace("weight", "bias"): t[UP][0]}), "up_proj.bias"),
        (lambda t: t[UP].put(9, np.nan), "layers/1/up_proj/kernel holds NaN"),
        (lambda t: t["model.norm.weight"].put(9, np.inf), "norm holds NaN or infinite"),
    ],
)
@pytest.mark.parametrize("fmt", [None, j4.INT4])
def test_bad_tensors_are_named(make_checkpoint, edit, message, fmt):
    with pytest.raises(ValueError, match=message):
        j4.load(make_checkpoint(edit), format=fmt)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": j4.INT4, "skip": "q_porj"}, "q_porj.*layers/0/q_proj/kernel"),
        ({"format": j4.INT4, "skip": "*"}, "nothing to quantize"),
        ({"skip": "q_proj"}, "needs a format"),
        ({"dtype": jnp.int8}, "dtype must be"),
    ],
)
def test_bad_options_are_named(float_folder, options, message):
    with pytest.raises(ValueError, match=message):
        j4.load(float_folder, **options)


def test_bad_files_are_named(make_checkpoint):
    folder = make_checkpoint()
    weights, index = folder / tensors.SINGLE, folder / tensors.INDEX
    for damaged in (weights.read_bytes()[:-9], (1 << 60).to_bytes(8, "little") + b"{}"):
        weights.write_bytes(damaged)
        with pytest.raises(ValueError, match="safetensors is truncated"):
            j4.load(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickled"):
        j4.load(folder)
    for shard, message in {"../a.safetensors": "outside", "b.safetensors": "has no b"}.items():
        index.write_text(json.dumps({"weight_map": {UP: shard}}))
        with pytest.raises((ValueError, OSError), match=message):
            j4.load(folder)
    with pytest.raises(FileNotFoundError, match="neither a folder nor a hub id"):
        j4.load(str(folder / "absent"))


def test_another_tools_quantization_is_refused(make_checkpoint):
    with pytest.raises(ValueError, match="hqq"):
        j4.load(make_checkpoint(quantization_config={"quant_method": "hqq"}))


def test_a_config_saved_by_notepad_loads(make_checkpoint, float_model):
    config = make_checkpoint() / "config.json"
    config.write_text(config.read_text().replace(",", ",\r\n"), "utf-8-sig")
    assert j4.load(config.parent).config == float_model.config


def test_the_hub_gives_weights_only_after_the_config_passes(make_checkpoint, monkeypatch):
    folders = {"a/good": make_checkpoint(), "a/bad": make_checkpoint(model_type="gpt2")}
    weights_for = []

    def download(hub_id, revision, allow_patterns):
        if tensors.SINGLE in allow_patterns:
            weights_for.append((hub_id, revision))
        return folders[hub_id]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    j4.load("a/good"), j4.load_tokenizer("a/good")
    with pytest.raises(ValueError, match="Unknown architecture"):
        j4.load("a/bad")
    assert weights_for == [("a/good", folders["a/good"].name)]


def test_dense_export_writes_back_what_was_read(float_folder, float_model, tmp_path):
    j4.save(float_model, tmp_path, "dense")
    np.testing.assert_equal(*(load_file(f / tensors.SINGLE) for f in (tmp_path, float_folder)))
    modes = {path.stat().st_mode for path in tmp_path.iterdir()}
    assert len(modes) == 1  # the weights are as readable as the rest


def test_dense_export_in_shards_holds_the_dequantized_weights(int4_model, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 60_000)
    j4.save(int4_model, tmp_path, "dense")
    assert len(list(tmp_path.glob("model-0000?-of-00003.safetensors"))) == 3
    found, wanted = map(jax.tree.leaves, (j4.load(tmp_path), j4.dequantize(int4_model)))
    jax.tree.map(np.testing.assert_array_equal, found, wanted)


HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize("take", [dict.pop, dict.get], ids=["as the head alone", "twice"])
def test_a_tied_table_may_be_stored_under_either_name(make_checkpoint, float_model, take):
    folder = make_checkpoint(lambda t: t.update({HEAD: take(t, EMBEDDING)}))
    chex.assert_trees_all_equal(j4.load(folder), float_model)
    assert j4.summary(folder).nbytes == j4.summary(float_model).nbytes


def test_a_head_that_differs_from_its_tied_embedding_is_used(make_checkpoint, float_model):
    folder = make_checkpoint(lambda t: t.update({HEAD: -t[EMBEDDING]}))
    with pytest.warns(UserWarning, match="stores a head of its own"):
        model = j4.load(folder)
    np.testing.assert_allclose(model([[1, 5]]), -float_model([[1, 5]]), atol=1e-6)
    assert model.files.json("config.json")["tie_word_embeddings"] is False


def test_every_file_of_the_tokenizer_travels_but_no_local_path(make_checkpoint, tmp_path):
    folder = make_checkpoint(_name_or_path="/home/someone/models/a")
    (folder / "additional_chat_templates").mkdir()
    names = "tokenizer.model", "merges.txt", "additional_chat_templates/tool_use.jinja"
    for name in names:
        (folder / name).write_text(name)
    for layout in ("dense", "native"):
        j4.save(j4.load(folder), folder := tmp_path / layout, layout)
        assert [(folder / name).read_text() for name in names] == list(names)
        assert "someone" not in (folder / "config.json").read_text()


def test_a_multimodal_checkpoint_gives_its_text_model_and_says_what_it_left(samples, tmp_path):
    with pytest.warns(UserWarning, match="no use for the tensors in visual, mtp"):
        model = j4.load(samples / "float-qwen3_5")
    j4.save(model, tmp_path, "dense")
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "qwen3_5_text"
    np.testing.assert_array_equal(j4.load(tmp_path)([[5, 6]]), model([[5, 6]]))
