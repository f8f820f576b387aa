"""Files that claim too much are refused before the memory is taken."""

import json
import os
import resource
import shutil
from pathlib import Path

import pytest

import jaxint4 as j4
from jaxint4.checkpoints.files import tensors
from jaxint4.checkpoints.foreign import settings

NATIVE = Path(__file__).parent / "version1"
STATUS = Path("/proc/self/statm")

pytestmark = pytest.mark.skipif(not STATUS.exists(), reason="the cap on memory is Linux's")


def refused(folder, message):
    """Loads with 512 MiB to spare."""
    used = int(STATUS.read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (512 << 20), before[1]))
    try:
        with pytest.raises((ValueError, OSError), match=message):
            j4.load(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def edit(path, change):
    change(value := json.loads(path.read_text()))
    path.write_text(json.dumps(value))


@pytest.fixture
def folder(float_folder, tmp_path):
    return shutil.copytree(float_folder, tmp_path / "float")


@pytest.fixture
def native(tmp_path):
    return shutil.copytree(NATIVE, tmp_path / "native")


SMALL_FILES = """
    config.json tokenizer.json chat_template.jinja jaxint4.json adapter_config.json
    quantize_config.json model.safetensors.index.json
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", SMALL_FILES)
def test_a_file_that_is_huge_or_endless(folder, name):
    (folder / tensors.SINGLE).unlink()
    (path := folder / name).touch()
    os.truncate(path, 8 << 30)  # a hole, which takes no disk
    refused(folder, f"{name} has 8,589,934,592 bytes; the limit is")
    path.unlink()
    os.mkfifo(path)
    refused(folder, f"{name} is missing, or is not a regular file")


@pytest.mark.parametrize("name", ["config.json", "jaxint4.json", "adapter_config.json"])
@pytest.mark.parametrize("depth", [500, 1_000_000])
def test_deep_nesting(folder, name, depth):
    (folder / name).write_text('{"a":' + "[" * depth + "]" * depth + "}")
    refused(folder, f"{name} is nested more than")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "the limit of 1024"),
        ({"num_hidden_layers": 1024}, "lacks weights"),
        ({"vocab_size": 10**12}, "has shape"),
        ({"quantization_config": {"dynamic": dict.fromkeys(map(str, range(20_000)), 1)}}, "16384"),
        ({"quantization_config": {"dynamic": {"(a{999}){999}": {}}}}, "repeats"),
        ({"quantization_config": {"dynamic": {"a" * 5000: {}}}}, "4096 characters"),
        ({"quantization_config": {"dynamic": {"(" * 2000 + ")" * 2000: {}}}}, "cannot be used"),
    ],
)
def test_a_config_that_asks_for_too_much(folder, changes, message):
    if "quantization_config" in changes:
        changes["quantization_config"] |= {"quant_method": "gptq", "bits": 4}
    edit(folder / "config.json", lambda config: config.update(changes))
    refused(folder, message)


def test_many_slow_patterns_share_one_time_limit(monkeypatch):
    monkeypatch.setattr(settings, "MOST_PATTERN_SECONDS", 0.02)
    rules = settings.Settings({"dynamic": {}})
    with pytest.raises(ValueError, match="timed out"):
        for _ in range(100_000):
            rules.part("dynamic").matches(r"(.*)(.*)\1\2[A-Z]", "model.layers.10.self_attn.q_proj")


def test_a_header_that_claims_too_much(folder):
    path = folder / tensors.SINGLE
    huge = json.dumps({"a": {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 4 << 40]}})
    for data, message in [
        ((90 << 20).to_bytes(8, "little"), "the limit is 16 MiB"),
        (len(huge).to_bytes(8, "little") + huge.encode(), "truncated or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        path.write_bytes(data)
        refused(folder, message)


def q_proj(manifest):
    return manifest["tree"]["dict"][1][1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["arrays"].append([[1 << 40], "float32", 0]), "arrays need 4,398"),
        (lambda m: m["arrays"].append([[1], "U99999999", 0]), "not a type of number"),
        (lambda m: q_proj(m).update(weight_shape=[32, 1 << 30]), "words of layers/0/q_proj"),
        (lambda m: q_proj(m)["format"].update(group_size=8), "scales of layers/0/q_proj"),
        (lambda m: q_proj(m)["quantized"].update(order={"array": 20}), "order of layers/0/q_proj"),
        (lambda m: q_proj(m)["quantized"].update(sparsity=None), "not understood"),
        (lambda m: q_proj(m).update(offset=1), "not understood"),
        (
            lambda m: m["tree"]["dict"][0].__setitem__(1, {"empty": [1 << 40], "dtype": "f4"}),
            "not und",
        ),
    ],
)
def test_a_manifest_that_would_have_a_kernel_read_past_its_arrays(native, change, message):
    edit(native / "jaxint4.json", change)
    refused(native, message)
