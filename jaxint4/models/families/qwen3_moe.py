"""Qwen3-MoE: Qwen3's attention, with experts in some or all layers."""

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, decoder, experts, mlp
from jaxint4.models.families.settings import Settings
from jaxint4.models.stages.experts import Router

ARCHITECTURE = "Qwen3MoeForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
}


def config(settings: Settings) -> Config:
    router = Router(settings.count("num_experts_per_tok"), settings.flag("norm_topk_prob"))
    dense, step = settings.layers_in("mlp_only_layers") or (), settings.count("decoder_sparse_step")
    slides = settings.flag("use_sliding_window") and settings["sliding_window"] is not None
    blocks = (
        (
            attention(settings, window, qk_norm=True),
            mlp(settings) if layer in dense or (layer + 1) % step else experts(settings, router),
        )
        for layer, window in enumerate(settings.windows(lambda _: slides))
    )
    return decoder(settings, blocks)
