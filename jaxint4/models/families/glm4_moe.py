"""GLM-4 MoE: DeepSeek-V3's experts, with ordinary attention and partial RoPE."""

from jaxint4.models.config import Config
from jaxint4.models.families import deepseek_v3
from jaxint4.models.families.llama import attention
from jaxint4.models.families.settings import Settings
from jaxint4.models.stages.attention import QKV

ARCHITECTURE = "Glm4MoeForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}


def config(settings: Settings) -> Config:
    mixer = attention(
        settings,
        rope_keys=("partial_rotary_factor",),
        qk_norm=settings.flag("use_qk_norm"),
        biases=QKV if settings.flag("attention_bias") else (),
    )
    return deepseek_v3.with_experts(settings, mixer)
