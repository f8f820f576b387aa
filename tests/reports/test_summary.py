import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxint4 as j4
from jaxint4.ops.attention.cache import slots_for

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def held(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


@pytest.fixture
def large(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path


def test_counts_a_model(int4_model):
    result = j4.summary(int4_model)
    layer = next(layer for layer in result.layers if layer.name == "layers/0/q_proj/kernel")
    assert (layer.bits, layer.nbytes) == (4 + 20 / 64, 64 * 32 + 64 * 2 + 64 * 2)
    choice = j4.explain(jnp.ones((1, 64)), int4_model.layers[0].q_proj.kernel)
    assert (layer.kernel, layer.reason) == (choice.implementation, choice.reason)
    assert result.parameters == 259 * 64 + 64 + 2 * 64 * (64 + 32 + 32 + 64 + 3 * 96 + 2)
    assert result.nbytes == held(int4_model)
    for layer in result.layers:
        assert sum(layer.split) == pytest.approx(8 * layer.nbytes / layer.size)


def test_splits_the_bits_of_double_quantization():
    (layer,) = j4.summary(jax.ShapeDtypeStruct((4096, 4096), "bfloat16"), format=j4.NF4).layers
    assert layer.split == (4, 8 / 64, 0, 32 / 64 / 256, 0, 0, 0)


@pytest.mark.parametrize("cache", [None, "bfloat16", "int8"])
def test_the_cache_is_what_generation_allocates(int4_model, cache):
    result = j4.summary(int4_model, context=300, batch=3, cache=cache)
    real = int4_model.empty_cache(3, slots_for(300, 3, 400), cache)
    assert result.cache_bytes == held(real)
    assert result.budget.inference == held((int4_model, real))


def test_plans_fine_tuning_before_there_are_adapters(int4_model):
    tuned = j4.add_lora(int4_model, 4)
    trainable, _ = j4.partition(tuned)
    budget = j4.summary(int4_model, rank=4).budget
    assert budget == j4.summary(tuned).budget
    assert (budget.adapters, budget.embeddings) == (held(trainable), tuned.embed_tokens.nbytes)
    counter = 4
    state = optax.adamw(1e-4).init(trainable)
    assert budget.training + counter == held((tuned, trainable, state))
    lion = optax.lion(1e-4)
    assert j4.summary(tuned, optimizer=lion).budget.optimizer == held(lion.init(trainable))


@pytest.mark.parametrize(
    "options",
    [{}, {"format": j4.INT4, "skip": "v_proj"}, {"format": j4.INT4, "dtype": "float32"}],
    ids=str,
)
def test_a_folder_gives_what_loading_would(float_folder, options):
    real = j4.load(float_folder, **options)
    assert j4.summary(float_folder, **options, context=9) == j4.summary(real, context=9)


def test_a_native_folder_is_described_without_its_arrays(int4_model, tmp_path):
    j4.save(int4_model, tmp_path)
    shutil.rmtree(tmp_path / "jaxint4.orbax")
    assert j4.summary(tmp_path) == j4.summary(int4_model)


@pytest.mark.parametrize(
    "name",
    ["gptq-v1-asym-actorder-qwen2", "awq-gemm-llama", "bnb-nf4-llama", "ct-ignore-channel-qwen2"],
)
def test_a_quantization_config_is_honoured(samples, tmp_path, name):
    shutil.copy(samples / name / "config.json", tmp_path)
    real = j4.summary(j4.load(samples / name))
    assert j4.summary(tmp_path) == j4.summary(samples / name) == real


def test_a_config_under_another_name_ignores_the_files_beside_it(float_folder, large):
    shutil.copy(float_folder / "config.json", large / "tiny.json")
    (large / "model.safetensors").write_text("not weights")
    assert j4.summary(large / "tiny.json").parameters == j4.summary(float_folder).parameters


def test_70b_from_its_config(large):
    fmt = j4.Format(group_size=128, symmetric=True)
    result = j4.summary(large / "config.json", format=fmt, context=8192, platform="gpu")
    linear = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    assert result.parameters == 70_553_706_496
    assert result.budget.weights == linear * 4.125 / 8 + 161 * 8192 * 2
    assert result.budget.embeddings == 2 * 128256 * 8192 * 2
    assert result.cache_bytes == 80 * 2 * 8192 * 1024 * 2
    assert {layer.kernel for layer in result.layers} == {"lookup", "gpu", "xla"}
    assert "layers/0-79/q_proj/kernel" in str(result)
    assert "layers/79/q_proj/kernel" in result.text(every_layer=True)


@pytest.mark.parametrize(("platform", "layout"), [("gpu", "tiles"), ("tpu", "lanes")])
def test_another_platform_has_its_own_padding_and_slow_paths(platform, layout):
    weight = j4.quantize(jnp.ones((96, 8)), j4.Format(group_size=24))
    result = j4.summary({"kernel": weight}, platform=platform)
    assert result.nbytes == weight.with_layout(layout).nbytes
    assert "not 24" in result.slow_paths[0] and "Slow path" in str(result)


def test_a_hub_id_fetches_only_configuration(large, monkeypatch):
    fetched = []

    def download(_, allow_patterns, **__):
        fetched.extend(allow_patterns)
        return str(large)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert j4.summary("some/model").parameters == 70_553_706_496
    assert all(name.endswith(("config.json", "jaxint4.json")) for name in fetched)


def test_a_function_shows_how_each_weight_is_used():
    def fn(params, ids):
        x = params["table"][ids]
        return jnp.einsum("td,dhk->thk", x, params["heads"]).sum() + jnp.tanh(params["odd"]).sum()

    shapes = {"table": (50, 64), "heads": (64, 4, 16), "odd": (64, 8)}
    params = {name: jnp.ones(shape) for name, shape in shapes.items()}
    ids = np.arange(5)
    planned = j4.summary(params, format=j4.INT4, rank=2, fn=fn, args=ids)
    tree = j4.add_lora(j4.quantize(params, fn=fn, args=ids), 2, fn=fn, args=ids)
    assert planned == j4.summary(tree, fn=fn, args=ids) and planned.nbytes == held(tree)

    tree |= {"table": j4.quantize(params["table"], axes=1), "odd": j4.quantize(params["odd"])}
    result = j4.summary(tree, fn=fn, args=ids)
    heads, odd, table = result.layers
    assert (heads.inputs, odd.kernel, table.kernel) == (64, "xla", "lookup")
    assert odd.reason in result.slow_paths and "tanh" in odd.reason


def test_shows_activations_and_rotation():
    fmt = j4.Format(activations="int8", rotation=64)
    (layer,) = j4.summary({"kernel": jnp.ones((64, 8))}, format=fmt).layers
    assert layer.format.endswith("rotation 64, int8 activations")


def test_prints_any_tree_as_text():
    tree = {"\x1b[red]\n": {"kernel": j4.quantize(jnp.ones((64, 64)))}, "step": 3}
    assert str(j4.summary(tree)).splitlines()[2].startswith("\\x1b[red]\\n/kernel  64x64  int4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 401}, "context holds 400"),
        ({"cache": "int4"}, "cache must be"),
        ({"platform": "npu"}, "platform must be"),
        ({"format": j4.NF4}, "quantized already"),
        ({"optimizer": optax.sgd(1)}, "for adapters"),
    ],
)
def test_a_bad_question_is_refused(int4_model, options, message):
    with pytest.raises(ValueError, match=message):
        j4.summary(int4_model, **options)


def test_attention_is_explained_like_a_product(int4_model):
    assert [x.implementation for x in j4.summary(int4_model).attention] == ["cpu"]
    on_gpu = j4.summary(int4_model, platform="gpu")
    assert "channels, not 16" in on_gpu.slow_paths[-1] and on_gpu.slow_paths[-1] in on_gpu.text()
