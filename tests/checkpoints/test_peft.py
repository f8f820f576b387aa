import dataclasses
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxint4 as j4
from jaxint4.checkpoints.foreign import peft
from jaxint4.core.trees.leaves import map_weights, named_leaves

Q = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight"


@pytest.fixture
def write_adapter(float_folder, tmp_path):
    """As PEFT would: rank 16 on each q_proj, with factors of ones."""

    def write(edit=None, **changes):
        shapes = {"A": (16, 64), "B": (64, 16)}
        tensors = {Q.format(i, x): np.ones(shapes[x], np.float32) for i in (0, 1) for x in "AB"}
        if edit:
            edit(tensors)
        save_file(tensors, tmp_path / peft.WEIGHTS)
        config = {"peft_type": "LORA", "r": 16, "lora_alpha": 32, "target_modules": ["q_proj"]}
        config |= {"base_model_name_or_path": str(float_folder)} | changes
        (tmp_path / peft.CONFIG).write_text(json.dumps(config))
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("changes", "scales"),
    [
        ({}, [2, 2]),
        ({"use_rslora": True, "target_modules": r".*\.q_proj"}, [8, 8]),
        ({"alpha_pattern": {r"1\..*q_proj": 4, "q_proj": 8, "proj": 1}}, [0.5, 0.25]),
        ({"r": 2, "rank_pattern": {"q_proj": 16}}, [2, 2]),
    ],
)
def test_the_multiplier_follows_the_config(write_adapter, changes, scales):
    model = j4.load(write_adapter(**changes))
    assert [float(x.q_proj.kernel.update()[0, 0]) / 16 for x in model.layers] == scales


def test_a_base_can_be_given_and_quantized(write_adapter, float_folder):
    def first_layer_only(tensors):
        del tensors[Q.format(1, "A")], tensors[Q.format(1, "B")]

    folder = write_adapter(first_layer_only, layers_to_transform=0, base_model_name_or_path="gone")
    with pytest.raises(FileNotFoundError, match=r"base of .* is missing"):
        j4.load(folder)
    first, second = (
        x.q_proj.kernel for x in j4.load(float_folder, format=j4.NF4, adapter=folder).layers
    )
    assert first.base.format == second.format == j4.NF4


def test_the_tokenizer_comes_from_the_base(write_adapter, tokenizer):
    assert j4.load_tokenizer(write_adapter()).encode("hi") == tokenizer.encode("hi")


@pytest.mark.parametrize(
    ("edit", "changes", "message"),
    [
        (None, {"use_dora": True}, "use_dora"),
        (None, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        (None, {"bias": "all"}, "bias"),
        (None, {"peft_type": "IA3"}, "ia3"),
        (None, {"init_lora_weights": "pissa"}, "pissa"),
        (None, {"some_new_option": 1}, "some_new_option"),
        (None, {"r": 8}, r"has shape \(16, 64\)"),
        (None, {"lora_alpha": "32"}, "lora_alpha"),
        (None, {"lora_alpha": None}, "lora_alpha"),
        (None, {"target_modules": ["q_proj", "v_proj"]}, "lacks.*v_proj.lora_A"),
        (None, {"target_modules": ["query"]}, "match none"),
        (
            lambda t: t.update(odd=t.pop(Q.format(1, "B"))),
            {},
            r"1\.self_attn.*lora_B.*instead: odd",
        ),
        (lambda t: t[Q.format(1, "B")].put(0, np.nan), {}, "NaN"),
        (lambda t: t.update({"base_model.model.lm_head.weight": np.ones((259, 64))}), {}, "table"),
    ],
)
def test_bad_adapters_are_named(write_adapter, edit, changes, message):
    with pytest.raises(ValueError, match=message):
        j4.load(write_adapter(edit, **changes))


def test_pickles_and_an_adapter_that_is_its_own_base_are_refused(write_adapter, tmp_path):
    with pytest.raises(FileNotFoundError, match="config"):
        j4.load(write_adapter(base_model_name_or_path=str(tmp_path)))
    (write_adapter() / peft.WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickled"):
        j4.load(tmp_path)


def test_an_export_brings_a_base_that_exists_nowhere_else(int4_model, float_folder, tmp_path):
    def fill(_, weight):
        if not isinstance(weight, j4.LoraArray):
            return weight
        a, b = (np.random.default_rng(0).normal(size=x.shape) for x in (weight.a, weight.b))
        return dataclasses.replace(weight, a=jnp.asarray(a), b=jnp.asarray(b))

    model = j4.add_lora(int4_model, 4, layers=["q_proj", "lm_head", "embed_tokens"])
    model = j4.add_lora(model, 2, 3, layers="layers/1/up_proj", rank_stabilized=True)
    model = map_weights(fill, model)
    with pytest.raises(ValueError, match="does not give other tools this model's base"):
        j4.save(model, tmp_path / "out", "peft", base=float_folder)
    j4.save(model, tmp_path / "out", "peft")
    found = load_file(tmp_path / "out" / peft.WEIGHTS)
    update = 2 * np.float32(found[Q.format(0, "B")]) @ np.float32(found[Q.format(0, "A")])
    np.testing.assert_allclose(update.T, model.layers[0].q_proj.kernel.update(), atol=1e-5)

    again = j4.load(shutil.move(tmp_path / "out", tmp_path / "moved"))
    for ours, theirs in zip(named_leaves(model), named_leaves(again), strict=True):
        dense = (j4.dequantize(x.value, jnp.float32) for x in (ours, theirs))
        np.testing.assert_allclose(*dense, atol=1e-5)


@pytest.mark.parametrize("method", ["awq", "best, smoothed"])
def test_an_adapter_of_the_float_model_is_refused_on_a_rescaled_copy(
    write_adapter, float_folder, int4_model, tmp_path_factory, method
):
    base = tmp_path_factory.mktemp("rescaled")
    j4.save(int4_model, base, card=j4.Card(float_folder, method))
    with pytest.raises(ValueError, match="rescaled by awq or smoothing"):
        j4.load(base, adapter=write_adapter())
    own = j4.load(write_adapter(base_model_name_or_path=str(base)))
    assert own.layers[0].q_proj.kernel.rank == 16


def test_another_tools_awq_is_rescaled_too_and_stays_so(
    write_adapter, int4_model, tmp_path_factory
):
    theirs, converted = (tmp_path_factory.mktemp("awq") for _ in range(2))
    j4.save(int4_model, theirs, "awq")
    assert j4.load(theirs, adapter=write_adapter())  # our card does not say that it is rescaled
    (theirs / "README.md").unlink()
    j4.save(j4.load(theirs), converted)
    for base in (theirs, converted):
        with pytest.raises(ValueError, match="rescaled by awq or smoothing"):
            j4.load(base, adapter=write_adapter())
