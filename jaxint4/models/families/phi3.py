"""Phi-3 and Phi-4: Llama with fused projections, partial RoPE and LongRoPE."""

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, decoder, mlp
from jaxint4.models.families.settings import Settings

ARCHITECTURE = "Phi3ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "partial_rotary_factor": 1.0,
    "rms_norm_eps": 1e-5,
}


def config(settings: Settings) -> Config:
    scaling = settings.get("rope_scaling")
    if isinstance(scaling, dict) and scaling.get("type") in ("su", "yarn"):  # LongRoPE's old names
        settings = Settings(settings, rope_scaling=scaling | {"rope_type": "longrope"})
    windows = settings.windows(lambda _: settings.get("sliding_window") is not None)
    keys, feed_forward = (
        ("partial_rotary_factor",),
        mlp(settings, layers=("gate_up_proj", "down_proj")),
    )
    mixers = (attention(settings, x, rope_keys=keys, is_fused=True) for x in windows)
    return decoder(settings, ((mixer, feed_forward) for mixer in mixers))
