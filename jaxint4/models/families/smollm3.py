"""SmolLM3: Llama with some layers that have no rotary embedding (NoPE)."""

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, decoder, mlp
from jaxint4.models.families.settings import Settings
from jaxint4.ops.attention.rope import NO_ROPE

ARCHITECTURE = "SmolLM3ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


def config(settings: Settings) -> Config:
    # Despite the key's name, a 1 in the list means that the layer has RoPE.
    has_rope = settings.per_layer(
        "no_rope_layers", (0, 1), lambda x: (x + 1) % settings.count("no_rope_layer_interval")
    )
    slides = settings.flag("use_sliding_window") and settings.get("sliding_window")
    windows = settings.windows(lambda layer: slides and not has_rope[layer])
    blocks = (
        (attention(settings, window, rope=None if rotates else NO_ROPE), mlp(settings))
        for window, rotates in zip(windows, has_rope, strict=True)
    )
    return decoder(settings, blocks)
