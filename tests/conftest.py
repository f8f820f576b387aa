import gc
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

# The tests read folders only. Those about the hub stand in for its client.
os.environ["HF_HUB_OFFLINE"] = "1"
# Saving an adapter notes where its base lies. The folder goes when the process ends.
_STATE = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = _STATE.name
# Each warpgroup that waits in the GPU interpreter can hold a thread of XLA's pool, so a pool with
# one thread for each core deadlocks on a small machine.
os.environ.setdefault("PJRT_NPROC", "8")
# The tolerances are a CPU's. `benchmarks/gpu` and `benchmarks/tpu` run the tests for a device.
os.environ.setdefault("JAX_PLATFORMS", "cpu")

SHARED = Path(os.environ.get("JAXINT4_TEST_DATA") or Path(__file__).parents[2] / "shared")
TINY = {
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 400,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_tokenizer(folder):
    """One token for each byte, after <pad>, <s> and </s>. It adds <s> itself."""
    names = ["<pad>", "<s>", "</s>"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    vocab = [*names, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": name, "special": True, **flags} for i, name in enumerate(names)
        ],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {name: i for i, name in enumerate(vocab)},
            "merges": [],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """Writes a random Llama as transformers would. `edit` changes its tensors first."""
    from safetensors.numpy import save_file

    def make(edit=None, dtype=np.float16, **changes):
        folder, rng = tmp_path_factory.mktemp("float"), np.random.default_rng(0)
        config = TINY | changes
        shapes = {"embed_tokens": (259, 64), "norm": (64,)}
        for layer in range(2):
            parts = {
                "self_attn.q_proj": (64, 64),
                "self_attn.k_proj": (32, 64),
                "self_attn.v_proj": (32, 64),
                "self_attn.o_proj": (64, 64),
                "mlp.gate_proj": (96, 64),
                "mlp.up_proj": (96, 64),
                "mlp.down_proj": (64, 96),
                "input_layernorm": (64,),
                "post_attention_layernorm": (64,),
            }
            shapes |= {f"layers.{layer}.{name}": shape for name, shape in parts.items()}
        tensors = {
            f"model.{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(dtype)
            for name, shape in shapes.items()
        }
        if edit:
            edit(tensors)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        write_tokenizer(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def float_folder(make_checkpoint):
    return make_checkpoint()


@pytest.fixture(scope="session")
def float_model(float_folder):
    import jaxint4

    return jaxint4.load(float_folder)


@pytest.fixture(scope="session")
def int4_model(float_model):
    import jaxint4

    return jaxint4.quantize(float_model)


@pytest.fixture(scope="session")
def tokenizer(float_folder):
    import jaxint4

    return jaxint4.load_tokenizer(float_folder)


@pytest.fixture(scope="session")
def templates():
    """Publishers' chat templates."""
    if not (SHARED / "templates").is_dir():
        pytest.skip("needs real chat templates: set JAXINT4_TEST_DATA")
    return SHARED / "templates"


@pytest.fixture(scope="session")
def samples():
    """Checkpoints that other tools wrote, each with the logits that transformers gives."""
    if not (SHARED / "checkpoints").is_dir():
        pytest.skip("needs other tools' checkpoints: set JAXINT4_TEST_DATA")
    return SHARED / "checkpoints"


def pytest_runtest_setup(item):
    """Most tests spend their time in LLVM. Only those of arithmetic need its optimized code."""
    import jax

    # Compiled programs take memory maps, and Linux gives a process 65,530.
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()
    if "JAX_DISABLE_MOST_OPTIMIZATIONS" not in os.environ:
        is_arithmetic = item.path.parent.name in ("attention", "core", "gpu", "ops", "tpu")
        optimized = is_arithmetic and item.path.name != "test_interpreted.py"
        jax.config.update("jax_disable_most_optimizations", not optimized)
