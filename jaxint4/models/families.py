"""Reads Hugging Face's `config.json`, as transformers 4 and 5 write it."""

from typing import Any

from jaxint4.models.block import ACTIVATIONS
from jaxint4.models.config import Attention, BlockConfig, Config, Norm
from jaxint4.models.rope import Rope

Settings = dict[str, Any]

MOST_LAYERS = 1024
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
# Each family's class in transformers, and the values it takes for keys that a file leaves out.
FAMILIES: dict[str, tuple[str, Settings]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
    "gemma3_text": (
        "Gemma3ForCausalLM",
        {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "tie_word_embeddings": True,
        },
    ),
}
_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4}
# Options that change the output, with the one value of each that the decoder implements.
_FIXED = {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "attention_chunk_size": None,
    "per_layer_config": None,
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "high_freq_factor", "low_freq_factor", "original_max_position_embeddings"),
}


def parse_config(settings: Settings) -> Config:
    """Returns the decoder's settings, refusing any option that it does not implement."""
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(
            f"Unknown architecture: config.json has model_type {family!r}. "
            f"Supported are {', '.join(FAMILIES)}."
        )
    architecture, defaults = FAMILIES[family]
    if settings.get("architectures") not in (None, [architecture]):
        raise ValueError(
            f"Unknown architecture {settings['architectures']}: the only {family} model "
            f"supported is {architecture}."
        )
    for key, value in _FIXED.items():
        if settings.get(key) not in (None, value):
            raise ValueError(f"config.json sets {key}={settings[key]!r}, which is not supported.")

    settings = _DEFAULTS | defaults | settings
    blocks = tuple(_block(settings, sliding) for sliding in _sliding_layers(settings))
    return Config(
        family,
        vocab=_count(settings, "vocab_size"),
        context=_count(settings, "max_position_embeddings"),
        blocks=blocks,
        tied=_flag(settings, "tie_word_embeddings"),
        embedding_scale=blocks[0].hidden ** 0.5 if family == "gemma3_text" else 1.0,
    )


def _block(settings: Settings, sliding: bool) -> BlockConfig:
    family = settings["model_type"]
    gemma = family == "gemma3_text"
    hidden, heads = _count(settings, "hidden_size"), _count(settings, "num_attention_heads")
    kv_heads = _count(settings, "num_key_value_heads", heads)
    head_dim = _count(settings, "head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(
            f"config.json needs num_attention_heads ({heads}) to be a multiple of "
            f"num_key_value_heads ({kv_heads}), and head_dim ({head_dim}) to be even."
        )
    activation = str(settings["hidden_activation" if gemma else "hidden_act"])
    if activation not in ACTIVATIONS:
        raise ValueError(f"The activation {activation!r} is not one of {', '.join(ACTIVATIONS)}.")

    biases: tuple[str, ...] = ("q_proj", "k_proj", "v_proj") if family == "qwen2" else ()
    if _flag(settings, "attention_bias") and not biases:
        biases = ("q_proj", "k_proj", "v_proj", "o_proj")
    if _flag(settings, "mlp_bias"):
        biases += ("gate_proj", "up_proj", "down_proj")
    scale = (_number(settings, "query_pre_attn_scalar") if gemma else head_dim) ** -0.5
    window = _count(settings, "sliding_window") if sliding else None
    return BlockConfig(
        hidden,
        _count(settings, "intermediate_size"),
        Attention(heads, kv_heads, head_dim, scale, _rope(settings, sliding), window),
        Norm(_number(settings, "rms_norm_eps"), offset=float(gemma)),
        activation,
        biases,
        qk_norm=gemma or family == "qwen3",
        output_norms=gemma,
    )


def _sliding_layers(settings: Settings) -> list[bool]:
    family, layers = settings["model_type"], _count(settings, "num_hidden_layers")
    if layers > MOST_LAYERS:
        raise ValueError(f"config.json has num_hidden_layers={layers}; the limit is {MOST_LAYERS}.")
    if family == "llama" and settings.get("sliding_window") is not None:
        raise ValueError("config.json sets sliding_window, which a llama model cannot have.")
    if family == "gemma3_text":
        period = _count(settings, "sliding_window_pattern")
        usual = [(layer + 1) % period != 0 for layer in range(layers)]
    elif family.startswith("qwen") and _flag(settings, "use_sliding_window"):
        first = _count(settings, "max_window_layers") if settings["max_window_layers"] else 0
        usual = [layer >= first for layer in range(layers)]
    else:
        usual = [family == "mistral" and settings["sliding_window"] is not None] * layers

    kinds = settings.get("layer_types")
    if kinds is None:
        return usual
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise ValueError(f"layer_types must list one of {known} for each of {layers} layers.")
    listed = [kind == "sliding_attention" for kind in kinds]
    if family == "llama" and any(listed):
        raise ValueError("config.json has sliding layer_types, which a llama model cannot have.")
    return listed


def _rope(settings: Settings, sliding: bool) -> Rope:
    given, scaling = settings.get("rope_parameters") or {}, settings.get("rope_scaling") or {}
    if not (isinstance(given, dict) and isinstance(scaling, dict)):
        raise ValueError("rope_parameters and rope_scaling in config.json must be objects.")
    local = sliding and settings["model_type"] == "gemma3_text"
    if given.keys() & {"full_attention", "sliding_attention"}:
        given = given.get("sliding_attention" if sliding else "full_attention") or {}
    theta = settings["rope_local_base_freq" if local else "rope_theta"]
    rope = {"rope_theta": theta} | given | ({} if local else scaling)
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if kind not in _ROPE_KEYS:
        raise ValueError(f"The rope type {kind!r} is not one of {', '.join(_ROPE_KEYS)}.")
    if rope.pop("partial_rotary_factor", None) not in (None, 1):
        raise ValueError("config.json sets partial_rotary_factor, which is not supported.")
    if extra := rope.keys() - {"rope_theta", "rope_type", "type", *_ROPE_KEYS[kind]}:
        raise ValueError(f"The rope type {kind!r} does not take {', '.join(sorted(extra))}.")

    theta, *values = (_number(rope, key) for key in ("rope_theta", *_ROPE_KEYS[kind]))
    if kind != "llama3":
        return Rope(theta, values[0] if values else 1.0)
    factor, high, low, original = values
    if high <= low:
        raise ValueError("config.json needs high_freq_factor to be above low_freq_factor.")
    return Rope(theta, factor, (original / high, original / low))


def _count(settings: Settings, key: str, default: int | None = None) -> int:
    value = default if settings.get(key) is None else settings[key]
    if type(value) is not int or not 0 < value < 2**63:
        raise ValueError(
            f"config.json needs {key} to be a positive integer below 2**63, got {value!r}."
        )
    return value


def _number(settings: Settings, key: str) -> float:
    value: Any = settings.get(key)
    if type(value) not in (int, float) or not 0 < value < 1e300:
        raise ValueError(
            f"config.json needs {key} to be a positive number below 1e300, got {value!r}."
        )
    return float(value)


def _flag(settings: Settings, key: str) -> bool:
    value = settings.get(key)
    if value not in (None, True, False):
        raise ValueError(f"config.json needs {key} to be true or false, got {value!r}.")
    return bool(value)
