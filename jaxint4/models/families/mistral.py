"""Mistral: Llama with a sliding window in every layer, if the config has one."""

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, decoder, mlp
from jaxint4.models.families.settings import Settings

ARCHITECTURE = "MistralForCausalLM"
DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def config(settings: Settings) -> Config:
    windows = settings.windows(lambda _: settings["sliding_window"] is not None)
    return decoder(settings, ((attention(settings, x), mlp(settings)) for x in windows))
