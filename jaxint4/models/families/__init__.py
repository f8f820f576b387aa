"""The families of models, each a module that reads Hugging Face's `config.json`.

A module has `ARCHITECTURE`, its class in transformers; `DEFAULTS`, the values that transformers
takes for keys that a file leaves out; and `config(settings)`.
"""

import re
from typing import Any

from jaxint4.models.config import Config
from jaxint4.models.families import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    granitemoe,
    lfm2,
    llama,
    ministral,
    ministral3,
    mistral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from jaxint4.models.families.settings import Settings

FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gemma3_text": gemma3,
    "smollm3": smollm3,
    "granite": granite,
    "granitemoe": granitemoe,
    "ministral": ministral,
    "ministral3": ministral3,
    "phi3": phi3,
    "olmo3": olmo3,
    "lfm2": lfm2,
    "qwen3_moe": qwen3_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5_moe,
    "gemma4_text": gemma4,
    "gpt_oss": gpt_oss,
    "glm4_moe": glm4_moe,
    "deepseek_v3": deepseek_v3,
}
# Models with towers for images or sound beside the text model, and that model's usual family.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_OF_THE_WHOLE = "tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype", "quantization_config"
_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4}
# Options that change the output, with the one value of each that the decoder implements. A family
# that implements other values has the key among its defaults.
_FIXED = {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "attention_chunk_size": None,
    "per_layer_config": None,
    "attn_output_gate": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the config.json of a multimodal model's text part alone, and any other as it is."""
    name, text = settings.get("model_type"), settings.get("text_config")
    if not (isinstance(name, str) and name in MULTIMODAL and isinstance(text, dict)):
        return settings
    if not re.search(
        "ForCausalLM|ForConditionalGeneration|^None$", str(settings.get("architectures"))
    ):
        raise ValueError(f"Unknown architecture {settings['architectures']}: it generates no text.")
    text = {"model_type": MULTIMODAL[name]} | text
    text |= {key: settings[key] for key in _OF_THE_WHOLE if settings.get(key) is not None}
    family = FAMILIES.get(str(text["model_type"]))
    return text | ({"architectures": [family.ARCHITECTURE]} if family else {})


def parse_config(settings: dict[str, Any]) -> Config:
    """Returns the decoder's settings, refusing any option that it does not implement."""
    name = (settings := text_settings(settings)).get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(
            f"Unknown architecture: config.json has model_type {name!r}. "
            f"Supported are {', '.join([*FAMILIES, *MULTIMODAL])}."
        )
    family = FAMILIES[name]
    if settings.get("architectures") not in (None, [family.ARCHITECTURE]):
        raise ValueError(
            f"Unknown architecture {settings['architectures']}: the only {name} model "
            f"supported is {family.ARCHITECTURE}."
        )
    for key, value in _FIXED.items():
        if key not in family.DEFAULTS and settings.get(key) not in (None, value):
            raise ValueError(f"config.json sets {key}={settings[key]!r}, which is not supported.")
    return family.config(Settings(_DEFAULTS | family.DEFAULTS | settings))
