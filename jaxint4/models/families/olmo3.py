"""OLMo 3: norms after each stage instead of before it, and mostly sliding windows."""

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, decoder, mlp
from jaxint4.models.families.settings import Settings

ARCHITECTURE = "Olmo3ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "sliding_window": 4096,
}


def config(settings: Settings) -> Config:
    # As in transformers, the flat settings are for the layers without a window alone.
    local = Settings(settings, rope_theta=DEFAULTS["rope_theta"], rope_scaling=None)
    mixers = (
        attention(
            local if window else settings,
            window,
            qk_norm=True,
            norms_span_heads=True,
            input_norm=None,
            output_norm="post_attention_layernorm",
        )
        for window in settings.windows(lambda layer: (layer + 1) % 4)
    )
    feed_forward = mlp(settings, input_norm=None, output_norm="post_feedforward_layernorm")
    return decoder(settings, ((mixer, feed_forward) for mixer in mixers))
