"""Qwen3.5's text model: gated delta nets in most layers, and gated attention in the rest."""

import dataclasses

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, decoder, mlp
from jaxint4.models.families.settings import Settings
from jaxint4.models.layers import Norm
from jaxint4.models.names import Names
from jaxint4.models.stage import Stage
from jaxint4.models.stages import mlp as mlp_stage
from jaxint4.models.stages.recurrent import DeltaNet

ARCHITECTURE = "Qwen3_5ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
# The sections of multimodal RoPE all have the same position in text.
_ROPE_KEYS = "partial_rotary_factor", "mrope_section", "mrope_interleaved"
_IN_DELTA_NET = "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias"
_RENAMED = {
    **{name: f"linear_attn.{name}" for name in _IN_DELTA_NET},
    **{f"shared_{name}": f"mlp.shared_expert.{name}" for name in mlp_stage.LINEARS},
    "conv": "linear_attn.conv1d",
    "gated_norm": "linear_attn.norm",
    "shared_expert_gate": "mlp.shared_expert_gate",
}


def config(settings: Settings, feed_forward: Stage | None = None) -> Config:
    if settings["hidden_act"] != "silu":
        raise ValueError(f"A delta net needs hidden_act 'silu', not {settings['hidden_act']!r}.")
    norm = Norm(settings.number("rms_norm_eps"), offset=1.0)
    linear = DeltaNet(
        hidden=settings.count("hidden_size"),
        norm=norm,
        length=settings.count("linear_conv_kernel_dim"),
        key_heads=settings.count("linear_num_key_heads"),
        value_heads=settings.count("linear_num_value_heads"),
        key_dim=settings.count("linear_key_head_dim"),
        value_dim=settings.count("linear_value_head_dim"),
    )
    if linear.value_heads % linear.key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
    full = attention(settings, rope_keys=_ROPE_KEYS, norm=norm, qk_norm=True, is_gated=True)
    feed_forward = dataclasses.replace(feed_forward or mlp(settings), norm=norm)
    is_linear = settings.per_layer(
        "layer_types",
        ("full_attention", "linear_attention"),
        lambda layer: (layer + 1) % settings.count("full_attention_interval"),
    )
    recurrent = frozenset(layer for layer, one in enumerate(is_linear) if one)
    output = (("o_proj", "linear_attn.out_proj"),)
    names = Names(tuple(_RENAMED.items()), output, recurrent, unused=(r"mtp\.",))
    return decoder(
        settings, ((linear if x else full, feed_forward) for x in is_linear), names=names
    )
