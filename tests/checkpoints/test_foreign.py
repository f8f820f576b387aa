"""Other tools' layouts, against files that they wrote and a plain decoder of each definition."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import jaxint4 as j4
from jaxint4.checkpoints.files import tensors
from jaxint4.checkpoints.foreign import bitsandbytes, settings
from jaxint4.checkpoints.foreign.formats import fixes_scales, format_for, format_for_merge
from jaxint4.checkpoints.stacks import stored_weights
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.trees.leaves import map_weights, named_leaves
from jaxint4.models.names import Names
from tests.models import family_cases

SAMPLES = """
    awq-gemm-llama awq-gemm-qwen2 bnb-fp4-mistral bnb-nf4-double-qwen3 bnb-nf4-llama
    ct-actorder-llama ct-asym-qwen3 ct-ignore-channel-qwen2 ct-sym-gemma3 ct-sym-llama
    gptq-v1-asym-actorder-qwen2 gptq-v1-asym-zero0-llama gptq-v1-perchannel-mistral
    gptq-v1-sym-llama gptq-v2-asym-qwen3 lora-plain lora-rslora-patterns
    ct-int4-qwen3-moe lora-experts
""".split()  # noqa: SIM905
CT, BNB = "compressed-tensors", "bitsandbytes"
UP, DOWN = "model.layers.1.mlp.up_proj", "model.layers.1.mlp.down_proj"
SYMMETRIC, ASYMMETRIC = j4.Format(group_size=32, symmetric=True), j4.Format(group_size=32)

pytestmark = pytest.mark.filterwarnings("ignore:vLLM")


def matrices(model):
    """The MLPs' matrices as transformers holds them, by module."""
    leaves = [
        (x.names[0], x.value) for x in named_leaves(model) if ".mlp." in Names().module(x.names[0])
    ]
    dense = {path: np.float32(j4.dequantize(weight, jnp.float32)) for path, weight in leaves}
    return {Names().module(p): w.T for p, w in dense.items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def fields(words, bits=4):
    """Unpacks the last axis, lowest field first."""
    shifted = words.astype(np.int64)[..., None] >> np.arange(0, 32, bits)
    return (shifted % 2**bits).reshape(len(words), -1)


def decode(folder, module):
    """One weight [outputs, inputs], from its layout's definition."""
    config, found = config_of(folder), load_file(folder / tensors.SINGLE)
    t = {key[len(module) + 1 :]: x for key, x in found.items() if key.startswith(f"{module}.")}
    if config["quant_method"] == "gptq":
        bits, groups = config["bits"], t["g_idx"]
        zeros = fields(t["qzeros"], bits) + (config["checkpoint_format"] == "gptq")
        return (fields(t["qweight"].T, bits) - zeros[groups].T) * t["scales"][groups].T
    if config["quant_method"] == "awq":
        groups = np.arange(len(t["qweight"])) // config["group_size"]
        steps = fields(t["qweight"]) - fields(t["qzeros"])[groups]
        steps = steps.reshape(len(steps), -1, 8)[..., np.argsort([0, 2, 4, 6, 1, 3, 5, 7])]
        return (steps.reshape(len(steps), -1) * t["scales"][groups]).T
    if config["quant_method"] == CT:
        groups = config["config_groups"].values()
        (scheme,) = (g["weights"] for g in groups if {module, "Linear"} & {*g["targets"]})
        (outputs, inputs), bits = t["weight_shape"], scheme["num_bits"]
        group = np.arange(inputs) // (scheme["group_size"] or inputs)
        zeros = 2 ** (bits - 1)
        if not scheme["symmetric"]:
            zeros = fields(t["weight_zero_point"].T, bits).T[:outputs, group]
        codes = fields(t["weight_packed"], bits)[:, :inputs]
        return (codes - zeros) * np.float32(t["weight_scale"])[:, group]
    name = f"weight.quant_state.bitsandbytes__{config['bnb_4bit_quant_type']}"
    state = json.loads(t[name].tobytes())
    levels = t["weight.quant_map"][np.hstack(np.divmod(t["weight"], 16)).ravel()]
    return (levels * t["weight.absmax"].repeat(state["blocksize"])).reshape(state["shape"])


def check_export(model, folder, layout):
    j4.save(model, folder, layout)
    wanted = matrices(model)
    for module in (UP, DOWN):
        if f"{module}.weight" not in (found := load_file(folder / tensors.SINGLE)) or (
            found[f"{module}.weight"].dtype == np.uint8
        ):
            np.testing.assert_array_equal(decode(folder, module), wanted[module])
    np.testing.assert_equal(matrices(j4.load(folder)), wanted)


def edit(folder, changes=(), change_tensors=None):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"].update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    if change_tensors:
        change_tensors(found := load_file(folder / tensors.SINGLE))
        save_file(found, folder / tensors.SINGLE)


@pytest.fixture(scope="module")
def exported(float_model, tmp_path_factory):
    """Gives a new copy of the small model in a layout."""
    made = {}

    def export(layout):
        if layout not in made:
            made[layout] = tmp_path_factory.mktemp("made")
            fmt = {"gptq": SYMMETRIC, BNB: j4.NF4}.get(layout, ASYMMETRIC)
            model = j4.quantize(float_model, fmt, skip="down_proj" if layout == BNB else ())
            j4.save(model, made[layout], layout)
        return shutil.copytree(made[layout], tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)

    return export


@pytest.mark.filterwarnings("error::jaxint4.SlowPathWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_samples_give_their_tools_logits(samples, name):
    model, path = j4.load(samples / name), samples / name / "expected.safetensors"
    expected, layer = load_file(path), safetensors.safe_open(path, "numpy").metadata()["layer"]
    np.testing.assert_allclose(model(expected["input_ids"]), expected["logits"], atol=1e-3)
    (weight,) = (
        x
        for path, x in stored_weights(j4.dequantize(model, jnp.float32))
        if x.ndim == 2 and Names().module(path) == layer
    )
    np.testing.assert_allclose(weight.T, expected["weight"], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gptq-v1-sym-llama", "gptq"),
        ("awq-gemm-llama", "awq"),
        ("ct-asym-qwen3", CT),
        ("bnb-fp4-mistral", BNB),  # its blocks span rows
    ],
)
def test_samples_are_written_back_bit_for_bit(samples, name, layout, tmp_path):
    j4.save(j4.load(samples / name), tmp_path, layout)
    ours, theirs = (load_file(folder / tensors.SINGLE) for folder in (tmp_path, samples / name))
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize(
    ("layout", "fmt", "skip"),
    [
        ("gptq", SYMMETRIC, "layers/0/down_proj"),
        ("gptq", j4.Format("int8", None), ()),
        ("awq", j4.INT4, "layers/0/o_proj"),  # 96 inputs leave a short last group
        (CT, ASYMMETRIC, "layers/0/o_proj"),
        (CT, j4.Format("int8", None), ()),
        (BNB, j4.NF4, ()),
    ],
)
def test_exports_hold_our_weights_exactly(float_model, layout, fmt, skip, tmp_path):
    check_export(j4.quantize(float_model, fmt, skip=skip), tmp_path, layout)


def test_mixed_formats_each_get_a_scheme(float_model, tmp_path):
    most = j4.quantize(float_model, ASYMMETRIC, skip="down_proj")
    check_export(j4.quantize(most, j4.Format("int8", None)), tmp_path, CT)
    assert len(config_of(tmp_path)["config_groups"]) == 2


def test_act_order_and_zero_points_of_zero_survive_gptq(float_model, tmp_path):
    def shuffle(_, weight):
        if not is_quantized(weight):
            return weight
        order = np.random.default_rng(0).permutation(weight.inputs).astype(np.int32)
        return dataclasses.replace(weight, zeros=weight.zeros & 0x0FF0, order=order)

    model = map_weights(shuffle, j4.quantize(float_model, ASYMMETRIC))
    with pytest.warns(UserWarning, match="vLLM refuses"):
        check_export(model, tmp_path, "gptq")
    assert "vLLM refuses asymmetric" in (tmp_path / "README.md").read_text()

    def to_version_1(found):
        for name in filter(lambda name: name.endswith("qzeros"), found):
            found[name] = found[name] - 0x11111111

    edit(tmp_path, {"checkpoint_format": None})
    np.testing.assert_equal(matrices(j4.load(tmp_path)), matrices(model))
    edit(tmp_path, {"format": "gptq"}, to_version_1)
    np.testing.assert_equal(matrices(j4.load(tmp_path)), matrices(model))
    edit(tmp_path, {"desc_act": False})
    with pytest.raises(ValueError, match="shuffled"):
        j4.load(tmp_path)


def test_a_symmetric_model_is_still_so_after_awq(exported, tmp_path):
    j4.save(j4.load(exported("gptq")), tmp_path / "awq", "awq")
    j4.save(j4.load(tmp_path / "awq"), tmp_path / "gptq", "gptq")
    assert config_of(tmp_path / "gptq")["sym"]


def test_rows_that_end_inside_a_byte(make_checkpoint, tmp_path):
    def narrow(found):
        for name in filter(lambda name: ".mlp." in name, found):
            found[name] = (found[name][:, :37] if "down" in name else found[name][:37]).copy()

    model = j4.load(make_checkpoint(narrow, intermediate_size=37), format=j4.Format("int4", None))
    check_export(model, tmp_path, CT)
    for layout in ("gptq", "awq"):
        with pytest.raises(ValueError, match=r"layers\.0\.mlp\.\w+ has 37.*native, compressed-t"):
            j4.save(model, tmp_path / "other", layout)
    data = np.arange(56, dtype=np.uint8)
    words = bitsandbytes._rows_of_words(data, 37, 3)
    assert words[1, 0].tobytes() == bytes.fromhex("21314151")  # from the low nibble of 0x12
    assert bitsandbytes._run_of_bytes(words, 37).tolist() == [*range(55), 0x30]


def test_a_quantized_head_is_read(exported):
    def add_head(found):
        parts = {key[len(UP) :]: x for key, x in found.items() if key.startswith(UP)}
        found |= {f"lm_head{key}": x for key, x in parts.items()}
        found["model.embed_tokens.weight"] = found["model.embed_tokens.weight"][:96]

    edit(folder := exported(CT), {"ignore": []}, add_head)
    config = json.loads((folder / "config.json").read_text())
    untied = config | {"tie_word_embeddings": False, "vocab_size": 96}
    (folder / "config.json").write_text(json.dumps(untied))
    logits = j4.load(folder).logits(jnp.eye(64))
    np.testing.assert_allclose(logits.T, decode(folder, UP), atol=1e-6)


def test_autogptqs_old_files_load(exported):
    def as_it_wrote(found):
        found[f"{UP}.bias"] = np.zeros(96, np.float16)
        del found[f"{UP}.g_idx"]

    wanted = matrices(j4.load(folder := exported("gptq")))
    edit(folder, {}, as_it_wrote)
    config = json.loads((folder / "config.json").read_text())
    side = {"bits": 4, "group_size": 32, "damp_percent": 0.01}
    (folder / "quantize_config.json").write_text(json.dumps(side | {"group_size": 64}))
    with pytest.raises(ValueError, match="disagree about group_size"):
        j4.load(folder)
    (folder / "quantize_config.json").write_text(json.dumps(side), "utf-8-sig")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    np.testing.assert_equal(matrices(j4.load(folder)), wanted)


def scheme(**changes):
    weights = {"num_bits": 4, "symmetric": False, "group_size": 32} | changes
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("gptq", {"bits": 3}, "bits=3"),
        ("gptq", {"bits": 8}, "qweight has shape.*8 bits"),
        ("gptq", {"group_size": 64}, "qzeros has shape.*group 64"),
        ("gptq", {"group_size": "32"}, "group_size"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "qzeros disagrees.*gptq_v2"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"dynamic": {"-:.*up_proj": {}}}, "lacks.*up_proj.weight"),
        ("gptq", {"dynamic": {".*up_proj": {"group_size": 64}}}, "up_proj.qzeros has shape"),
        ("gptq", {"dynamic": {"(": {}}}, "cannot be used"),
        ("gptq", {"dynamic": {"(a{999}){999}": {}}}, "repeats"),
        ("awq", {"version": "GEMV"}, "gemv"),
        ("awq", {"zero_point": False}, "zero_point"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"modules_to_not_convert": ["up_proj"]}, "lacks.*up_proj.weight"),
        (CT, {"format": "float-quantized"}, "float-quantized"),
        (CT, {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (CT, {"transform_config": {"config_groups": {}}}, "transform_config"),
        (CT, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (CT, {"config_groups": {"g": {"input_activations": {"num_bits": 8}}}}, "input_activations"),
        (CT, {"config_groups": []}, "must be an object"),
        (CT, {"ignore": ["re:.*up_proj"]}, "lacks.*up_proj.weight"),
        (CT, scheme(symmetric=True), "weight_zero_point"),
        (CT, scheme(actorder="group"), "lacks.*weight_g_idx"),
        (CT, scheme(type="float"), "float"),
        (CT, scheme(strategy="block"), "block"),
        (BNB, {"load_in_8bit": True}, "load_in_8bit"),
        (BNB, {"bnb_4bit_quant_type": "fp4"}, "fp4.*missing"),
        (BNB, {"bnb_4bit_use_double_quant": True}, "use_double_quant"),
    ],
)
def test_settings_that_are_unknown_or_untrue_are_named(exported, layout, changes, message):
    edit(folder := exported(layout), changes)
    with pytest.raises(ValueError, match=message):
        j4.load(folder)


def with_state(**changes):
    def change(found):
        name = f"{UP}.weight.quant_state.bitsandbytes__nf4"
        state = json.loads(found[name].tobytes()) | changes
        found[name] = np.frombuffer(json.dumps(state).encode(), np.uint8)

    return change


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("gptq", lambda t: t[f"{UP}.scales"].put(3, np.inf), "scales holds NaN or infinite"),
        ("gptq", lambda t: t[f"{UP}.g_idx"].put(3, 10**6), "g_idx does not deal"),
        ("gptq", lambda t: t.update({f"{UP}.bias": np.ones(96, np.float16)}), "up_proj.bias"),
        ("awq", lambda t: t.pop(f"{UP}.qzeros"), "lacks.*qzeros"),
        (CT, lambda t: t.pop(f"{UP}.weight_zero_point"), "lacks.*weight_zero_point"),
        (CT, lambda t: t[f"{UP}.weight_shape"].put(0, 2**40), "weight_shape is"),
        (BNB, with_state(shape=[2**40, 64]), "shape"),
        (BNB, with_state(blocksize=0), "blocksize"),
    ],
)
def test_bad_tensors_are_named(exported, layout, change, message):
    edit(folder := exported(layout), {}, change)
    with pytest.raises(ValueError, match=message):
        j4.load(folder)


def test_a_pattern_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(settings, "MOST_PATTERN_SECONDS", 0.05)
    with pytest.raises(ValueError, match="timed out"):
        settings.Settings({}).matches(
            r"(.*.*)*(.*)\1\2[A-Z]", "model.layers.10.self_attn.q_proj" * 2
        )


def test_what_would_need_requantizing_is_refused(float_model, int4_model, tmp_path):
    tiny = jax.tree.map(lambda x: x / 2**16 if x.dtype == jnp.bfloat16 else x, int4_model)
    for model, layout, message in [
        (int4_model, BNB, "is int4.*native, gptq, awq, compressed-tensors, dense"),
        (j4.quantize(float_model, j4.NF4, skip="down_proj"), "awq", "native, bitsandbytes, dense"),
        (j4.quantize(float_model, j4.Format("nf4", 16)), BNB, "q_proj has 64.*each 32 weights"),
        (j4.quantize(float_model, j4.Format("fp4"), skip="*[pnekv]_proj"), BNB, "levels"),
        (float_model, "gptq", "none of its layers"),
        (int4_model.with_quantized_tables(j4.INT4), CT, "embed_tokens is quantized"),
        (j4.add_lora(int4_model, layers="q_proj"), CT, "adapters.*peft"),
        (tiny, "gptq", "outside float16's range"),
    ]:
        with pytest.raises(ValueError, match=message):
            j4.save(model, tmp_path / "out", layout)
    assert not (tmp_path / "out").exists()


def test_formats_suit_the_layout_and_its_servers(float_model, int4_model):
    config, fp4 = float_model.config, j4.Format("fp4", table=bitsandbytes.LEVELS["fp4"])
    assert format_for("gptq", config, j4.NF4) == SYMMETRIC
    assert format_for("awq", config, j4.Format(group_size=None)) == ASYMMETRIC
    assert format_for(CT, config, j4.INT4, skip="down_proj") == j4.INT4
    assert format_for(BNB, config, j4.INT4, skip="down_proj") == j4.Format("nf4")
    assert format_for(BNB, config, j4.Format("fp4"), skip="down_proj") == fp4
    assert format_for(BNB, config, j4.NF4) == j4.Format("nf4", 32)
    assert format_for("native", config, j4.NF4) == j4.NF4
    assert [format_for_merge(x, int4_model) for x in ("gptq", "awq")] == [SYMMETRIC, None]
    assert format_for_merge("awq", j4.with_activations(int4_model, "int8")) == ASYMMETRIC
    for layout, options, message in [
        (BNB, {"insist": ["grid"]}, "grid to be nf4 or fp4, not int4"),
        ("awq", {"insist": ["group_size"]}, "group_size to be 32, not 64"),
        (CT, {"skip": "k_proj"}, "vLLM joins"),
    ]:
        with pytest.raises(ValueError, match=message):
            format_for(layout, config, j4.INT4, **options)


def test_a_merge_may_not_tune_the_scales_of_blocks_that_span_rows(samples):
    whole, spanning = (j4.load(samples / name) for name in ("bnb-nf4-llama", "bnb-fp4-mistral"))
    assert [fixes_scales(BNB, whole), fixes_scales(BNB, spanning)] == [False, True]
    assert format_for_merge(BNB, spanning) is None


def test_a_card_is_replaced_only_while_it_is_ours(float_model, tmp_path):
    card, readme = j4.Card("me/base", "<b>best</b>", {"KL": 0.125}), tmp_path / "README.md"
    j4.save(float_model, tmp_path, "dense")
    j4.save(float_model, tmp_path, "dense", overwrite=True, card=card)
    text = readme.read_text()
    for part in (
        'base_model: "me/base"',
        r"Method: \<b\>best",
        "float16 in 14 layers",
        "KL: 0.125",
    ):
        assert part in text
    readme.write_text(edited := text.replace("## Quality", "## My notes"))
    j4.save(float_model, tmp_path, "dense", overwrite=True, card=j4.Card(str(tmp_path)))
    assert readme.read_text() == edited
    assert str(tmp_path.parent) not in (tmp_path / "jaxint4-card.md").read_text()


@pytest.mark.parametrize("name", [name for name in SAMPLES if "lora" not in name])
def test_merging_a_zero_adapter_changes_no_weight(samples, name):
    base = j4.load(samples / name)
    merged = j4.merge_lora(j4.add_lora(base, 1, layers="0/*up_proj"), method="nearest", report=None)
    before, after = (j4.dequantize(x.layers[0].kernels, "float32") for x in (base, merged))
    jax.tree.map(np.testing.assert_array_equal, after, before)


def test_symmetric_awq_as_gptqmodel_writes_it(float_model, tmp_path):
    j4.save(model := j4.quantize(float_model, SYMMETRIC), tmp_path, "awq")
    edit(tmp_path, {"zero_point": False})
    np.testing.assert_allclose(j4.load(tmp_path)([[1, 5]]), model([[1, 5]]), atol=1e-4)


def test_experts_are_exported_only_as_transformers_can_read_them(tmp_path):
    model = j4.load(family_cases.write("qwen3_moe", tmp_path))
    assert format_for(CT, model.config, j4.INT4) == SYMMETRIC
    partly = j4.quantize(model, SYMMETRIC, skip="experts_down_proj")
    mixed = j4.quantize(partly, j4.Format("int8", 32, symmetric=True))
    refused = {
        "symmetric": j4.quantize(model, ASYMMETRIC),
        "every expert": partly,
        "one format": mixed,
    }
    for cause, one in refused.items():
        with pytest.raises(ValueError, match=cause):
            j4.save(one, tmp_path / "out", CT)
    j4.save(rounded := j4.quantize(model, SYMMETRIC), tmp_path / "out", CT)
    up = np.float32(rounded.layers[1].experts_gate_up_proj.kernel.dequantize())[3, :, 32:].T
    np.testing.assert_array_equal(
        decode(tmp_path / "out", "model.layers.1.mlp.experts.3.up_proj"), up
    )
    assert "group 32 in 13 layers" in (tmp_path / "out/README.md").read_text()
