"""DeepSeek-V3: latent attention, and after a few dense layers, experts with a shared one."""

import dataclasses

from jaxint4.models.config import Config
from jaxint4.models.families import rope as ropes
from jaxint4.models.families.llama import attention, decoder, experts, mlp, shared_expert
from jaxint4.models.families.settings import Settings
from jaxint4.models.names import Names
from jaxint4.models.stage import Stage
from jaxint4.models.stages import mlp as mlp_stage
from jaxint4.models.stages.experts import Router
from jaxint4.models.stages.latent import LatentAttention

ARCHITECTURE = "DeepseekV3ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_RENAMED = {f"shared_{name}": f"mlp.shared_experts.{name}" for name in mlp_stage.LINEARS}
_RENAMED["choice_bias"] = "mlp.gate.e_score_correction_bias"


def config(settings: Settings) -> Config:
    turning, value_dim = settings.count("qk_rope_head_dim"), settings.count("v_head_dim")
    if value_dim > (dim := turning + settings.count("qk_nope_head_dim")):
        raise ValueError(f"config.json needs v_head_dim to be at most the keys' {dim} channels.")
    rope, own, scale = ropes.read(settings, turning), ropes.parameters(settings), dim**-0.5
    if own.get("mscale_all_dim"):
        scale *= ropes.yarn_gain(own["factor"], own.number("mscale_all_dim")) ** 2
    biased = "q_a_proj", "kv_a_proj_with_mqa", "o_proj"
    mixer = attention(
        Settings(settings, head_dim=dim, num_key_value_heads=None),
        scale=scale,
        rope=dataclasses.replace(
            rope, width=turning, is_interleaved=settings.flag("rope_interleave")
        ),
        kind=LatentAttention,
        query_rank=None if settings["q_lora_rank"] is None else settings.count("q_lora_rank"),
        kv_rank=settings.count("kv_lora_rank"),
        rope_dim=turning,
        value_dim=value_dim,
        biases=biased if settings.flag("attention_bias") else (),
    )
    return with_experts(settings, mixer)


def with_experts(settings: Settings, mixer: Stage) -> Config:
    """The decoder around any mixer."""
    router = Router(
        settings.count("num_experts_per_tok"),
        settings.flag("norm_topk_prob"),
        (settings.count("n_group"), settings.count("topk_group")),
        settings.number("routed_scaling_factor"),
    )
    width = settings.count("n_shared_experts", least=0) * settings.count("moe_intermediate_size")
    sparse = experts(settings, router, shared=shared_expert(settings, width) if width else None)
    dense, layers = settings.count("first_k_dense_replace", least=0), len(settings.windows())
    blocks = ((mixer, mlp(settings) if layer < dense else sparse) for layer in range(layers))
    # Layers past the last predict further tokens, for speculative decoding.
    extra = range(layers, layers + min(settings.count("num_nextn_predict_layers", 1, least=0), 16))
    names = Names(tuple(_RENAMED.items()), unused=tuple(rf"model\.layers\.{x}\." for x in extra))
    return decoder(settings, blocks, names=names)
