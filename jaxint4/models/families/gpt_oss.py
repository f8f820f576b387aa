"""gpt-oss: attention with sinks and alternating windows, and experts with biases and clamps."""

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, decoder, experts
from jaxint4.models.families.settings import Settings
from jaxint4.models.names import Names
from jaxint4.models.stages.experts import DOWN, GATE_UP, ROUTER, Router

ARCHITECTURE = "GptOssForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "attention_bias": True,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_NAMES = Names(((ROUTER, "mlp.router"), ("router_bias", "mlp.router.bias")), stacks="inputs first")


def config(settings: Settings) -> Config:
    if not (settings.get("rope_parameters") or settings.get("rope_scaling")):
        settings = Settings(settings, rope_scaling=_YARN)
    feed_forward = experts(
        settings,
        Router(settings.count("num_experts_per_tok"), has_bias=True),
        "intermediate_size",
        clamped=(settings.number("swiglu_alpha"), settings.number("swiglu_limit")),
        biases=(GATE_UP, DOWN),
    )
    windows = settings.windows(lambda layer: layer % 2 == 0)
    blocks = ((attention(settings, window, has_sinks=True), feed_forward) for window in windows)
    return decoder(settings, blocks, names=_NAMES)
