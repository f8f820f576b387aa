"""Damaged files load as they should, or are refused with a reason.

`JAXINT4_FUZZ_ROUNDS=5000 pytest tests/checkpoints/test_fuzz.py` goes on for longer.
"""

import json
import os
import random
import shutil
import traceback
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.checkpoints.files import shards
from jaxint4.checkpoints.native import store as native

STORED = Path(__file__).parent / "release-0.1.0"
ROUNDS = int(os.environ.get("JAXINT4_FUZZ_ROUNDS", 30))
VALUES = [
    *(None, True, False, 0, -1, 1, 2, 4, 8, 64, 4.0, 0.5, 2**31, 2**63, 10**400, 1e308, np.nan),
    *("", "x", "..", "../x.safetensors", "\0", "\ud800", "re:(", ".*", "x" * 5000, "F64", "int8"),
    *([], [[]], [None], [0], [2**40, 2**40], ["x"], [{}], {}, {"": None}, {"x": {}}, {"array": 0}),
]
# Settings that these files may have, and the ones written here do not.
KEYS = """
    dynamic lm_head format modules_in_block_to_quantize modules_to_not_convert sparsity_config
    actorder bnb_4bit_quant_storage revision layers_to_transform exclude_modules use_rslora
    rope_scaling rope_parameters layer_types head_dim sliding_window architectures pad_token order
    smoothing rotation table dropout_key
""".split()  # noqa: SIM905

pytestmark = pytest.mark.filterwarnings("ignore:vLLM")


def edit_json(value, rng):
    """Changes, adds or removes one entry. Shallow ones are likelier, as there are fewer."""
    while True:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if not (value[key] and isinstance(value[key], dict | list) and rng.random() < 0.85):
            break
        value = value[key]
    if (draw := rng.random()) < 0.15:
        del value[key]
    else:
        key = rng.choice(KEYS) if draw < 0.35 and isinstance(value, dict) else key
        value[key] = rng.choice(VALUES)


def damaged(path, rng):
    """Returns the file's new bytes, and whether the weights may then rightly differ."""
    data = path.read_bytes()
    if path.suffix == ".json" and rng.random() < 0.9:
        value = json.loads(data)
        is_forged = path.name == native.MANIFEST and rng.random() < 0.8
        if is_forged:
            value.pop("checksum", None)
        edit_json(value.get("quantization_config", value) if rng.random() < 0.7 else value, rng)
        return json.dumps(value).encode(), path.name == native.MANIFEST and "checksum" not in value
    if path.suffix == ".safetensors" and rng.random() < 0.5:
        end = 8 + int.from_bytes(data[:8], "little")
        edit_json(header := json.loads(data[8:end]), rng)
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + data[end:], False
    at = len(data) - 1 - rng.randrange(min(len(data), 80_000))  # a header's spaces are dull
    if rng.random() < 0.3:
        return data[:at], False
    flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    is_summed = native.ARRAYS in str(path) or b'"checksum"' in data
    return flipped, not is_summed  # safetensors has no checksum


@pytest.fixture(scope="module")
def folders(float_folder, float_model, int4_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("fuzz")
    for layout in ("gptq", "awq", "compressed-tensors"):
        j4.save(int4_model, root / layout, layout)
    j4.save(j4.quantize(float_model, j4.NF4), root / "bitsandbytes", "bitsandbytes")
    j4.save(j4.add_lora(float_model, 2, layers="q_proj"), root / "peft", "peft", base=float_folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 60_000)
        j4.save(float_model, root / "sharded", "dense")
    j4.save(j4.load(STORED / "model"), root / "model")
    for name in ("tree", "finetuned"):
        shutil.copytree(STORED / name, root / name, ignore=shutil.ignore_patterns("checkpoints"))
    return root


def opened(folder):
    if (folder / "tokenizer.json").exists():
        tokenizer = j4.load_tokenizer(folder)
        assert all(type(token) is int for token in (*tokenizer.encode("Hi"), tokenizer.eos_id or 0))
        if tokenizer.chat_template:
            tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    return j4.load(folder)


def have_equal_weights(*trees):
    def equal(trees):
        ours, theirs = ([bytes(native.raw_bytes(x)) for x in jax.tree.leaves(t)] for t in trees)
        return ours == theirs

    return equal(trees) or equal(map(j4.dequantize, trees))  # as when zero points are spelled out


@pytest.mark.parametrize(
    "name",
    "gptq awq compressed-tensors bitsandbytes peft sharded model tree finetuned".split(),  # noqa: SIM905
)
def test_damage_is_refused_or_harmless(folders, name, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: STORED / "float")
    folder, rng, faults, refused = folders / name, random.Random(name), {}, 0
    wanted = opened(folder)
    paths = sorted(x for x in folder.rglob("*") if x.is_file() and x.stat().st_size)
    likely = [x for x in paths if x.suffix in (".json", ".safetensors") and "token" not in x.name]
    for turn in range(ROUNDS):
        path = rng.choice(likely if rng.random() < 0.7 else paths)
        whole, (data, may_differ) = path.read_bytes(), damaged(path, rng)
        path.write_bytes(data)
        try:
            found = opened(folder)
            if not (may_differ or have_equal_weights(found, wanted)):
                faults[f"{path.name}, turn {turn}"] = "other weights"
        except Exception as error:
            last, refused = traceback.extract_tb(error.__traceback__)[-1], refused + 1
            is_ours = "jaxint4" in Path(last.filename).parts and last.line.startswith("raise")
            is_named = is_ours or getattr(error, "filename", None)
            if not (isinstance(error, ValueError | TypeError | OSError) and is_named):
                faults[f"{last.filename}:{last.lineno}"] = f"{path.name}, {turn}: {error!r:.200}"
        path.write_bytes(whole)
    assert not faults, "\n".join(map(str, faults.items()))
    assert 0 < refused < ROUNDS
