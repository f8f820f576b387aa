"""Qwen3: Llama with a norm on each head's queries and keys."""

from jaxint4.models.config import Config
from jaxint4.models.families import qwen2
from jaxint4.models.families.llama import attention, decoder, mlp
from jaxint4.models.families.settings import Settings

ARCHITECTURE = "Qwen3ForCausalLM"
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def config(settings: Settings) -> Config:
    windows = qwen2.windows(settings)
    blocks = ((attention(settings, x, qk_norm=True), mlp(settings)) for x in windows)
    return decoder(settings, blocks)
