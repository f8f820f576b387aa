"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, decoder, mlp
from jaxint4.models.families.settings import Settings
from jaxint4.models.stages.attention import QKV

ARCHITECTURE = "Qwen2ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def config(settings: Settings) -> Config:
    blocks = ((attention(settings, x, biases=QKV), mlp(settings)) for x in windows(settings))
    return decoder(settings, blocks)


def windows(settings: Settings) -> list[int | None]:
    first = settings.count("max_window_layers") if settings["max_window_layers"] else 0
    return settings.windows(lambda layer: settings.flag("use_sliding_window") and layer >= first)
