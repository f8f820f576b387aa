"""Qwen3.5-MoE's text model: Qwen3.5 with experts, and a shared one behind a gate."""

from jaxint4.models.config import Config
from jaxint4.models.families import qwen3_5
from jaxint4.models.families.llama import experts, shared_expert
from jaxint4.models.families.settings import Settings
from jaxint4.models.stages.experts import Router

ARCHITECTURE = "Qwen3_5MoeForCausalLM"
DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def config(settings: Settings) -> Config:
    router = Router(settings.count("num_experts_per_tok"))
    shared = shared_expert(settings, settings.count("shared_expert_intermediate_size"))
    return qwen3_5.config(settings, experts(settings, router, shared=shared, shared_is_gated=True))
