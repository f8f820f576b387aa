"""The families of models, each a module that reads Hugging Face's `config.json`.

A module has `ARCHITECTURE`, its class in transformers; `DEFAULTS`, the values that transformers
takes for keys that a file leaves out; and `config(settings)`.
"""

from typing import Any

from jaxint4.models.config import Config
from jaxint4.models.families import gemma3, granite, llama, mistral, qwen2, qwen3, smollm3
from jaxint4.models.families.settings import Settings

FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gemma3_text": gemma3,
    "smollm3": smollm3,
    "granite": granite,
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


def parse_config(settings: dict[str, Any]) -> Config:
    """Returns the decoder's settings, refusing any option that it does not implement."""
    name = settings.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(
            f"Unknown architecture: config.json has model_type {name!r}. "
            f"Supported are {', '.join(FAMILIES)}."
        )
    family = FAMILIES[name]
    if settings.get("architectures") not in (None, [family.ARCHITECTURE]):
        raise ValueError(
            f"Unknown architecture {settings['architectures']}: the only {name} model "
            f"supported is {family.ARCHITECTURE}."
        )
    for key, value in _FIXED.items():
        if settings.get(key) not in (None, value):
            raise ValueError(f"config.json sets {key}={settings[key]!r}, which is not supported.")
    return family.config(Settings(_DEFAULTS | family.DEFAULTS | settings))
