"""Gemma 4's text model: Gemma 3 with shared keys, per-layer embeddings, or experts."""

import dataclasses
from typing import Any

from jaxint4.models.config import Config
from jaxint4.models.families.llama import activation, attention, common, decoder, experts, mlp
from jaxint4.models.families.settings import Settings
from jaxint4.models.names import Names
from jaxint4.models.stage import Stage
from jaxint4.models.stages.attention import QKV
from jaxint4.models.stages.experts import ROUTER, Router
from jaxint4.models.stages.gemma4 import ExpertsBesideMLP, PerLayerInput, SharingAttention

ARCHITECTURE = "Gemma4ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    },
} | dict.fromkeys(("final_logit_softcapping", "per_layer_config", "use_bidirectional_attention"))
_RENAMED = {
    "experts": "experts",
    ROUTER: "router.proj",
    "router_scale": "router.scale",
    "expert_scales": "router.per_expert_scale",
}


def config(settings: Settings) -> Config:
    if (both_ways := settings["use_bidirectional_attention"]) not in (None, False, "vision"):
        raise ValueError(f"use_bidirectional_attention={both_ways!r} is not supported.")
    hidden, width = (
        settings.count("hidden_size"),
        settings.count("hidden_size_per_layer_input", 0, 0),
    )
    if width and settings["vocab_size_per_layer_input"] != settings["vocab_size"]:
        raise ValueError("config.json needs vocab_size_per_layer_input to equal vocab_size.")
    windows = [*settings.windows(lambda layer: (layer + 1) % 6)[:-1], None]
    first_sharing = len(windows) - settings.count("num_kv_shared_layers", 0, least=0)
    mixers, end = _mixers(settings, windows, first_sharing)
    blocks = []
    for layer, mixer in enumerate(mixers):
        stages = [mixer, _feed_forward(settings, layer >= first_sharing)]
        if width:
            fields: Any = common(settings) | {
                "activation": activation(settings, "hidden_activation")
            }
            stages += [
                PerLayerInput(
                    start=end, width=width, output_norm="post_per_layer_input_norm", **fields
                )
            ]
        blocks.append((*stages[:-1], dataclasses.replace(stages[-1], scalar="layer_scalar")))
    unused = (rf".*layers\.{x}\.self_attn\.[kv]_" for x in range(first_sharing, len(windows)))
    cap = settings["final_logit_softcapping"] and settings.number("final_logit_softcapping")
    return decoder(
        settings,
        blocks,
        embedding_scale=hidden**0.5,
        logit_cap=cap or None,
        shared_channels=end - hidden,
        per_layer_width=width,
        names=Names(tuple(_RENAMED.items()), stacks="stacked", unused=tuple(unused)),
    )


def _mixers(settings: Settings, windows: list[Any], first_sharing: int) -> tuple[list[Stage], int]:
    """Also returns where the shared keys and values end in the stream."""
    sources = {window: layer for layer, window in enumerate(windows[: max(first_sharing, 0)])}
    if not {*windows} <= sources.keys():
        raise ValueError(
            "num_kv_shared_layers leaves some layers none of their type to share with."
        )
    mixers, places, end = list[Stage](), dict[Any, int](), settings.count("hidden_size")
    for layer, window in enumerate(windows):
        has_values = window or not settings.flag("attention_k_eq_v")
        mixer = attention(
            _of_layer(settings, layer, window),
            window,
            scale=1.0,
            kind=SharingAttention,
            qk_norm=True,
            output_norm="post_attention_layernorm",
            projections=QKV[: 1 if layer >= first_sharing else 3 if has_values else 2],
        )
        if layer == sources[window] and window in windows[first_sharing:]:
            places[window], end = end, end + 2 * mixer.widths[1]
        shared: Any = {"shared_at": places.get(window)}
        mixers.append(dataclasses.replace(mixer, **shared))
    return mixers, end


def _of_layer(settings: Settings, layer: int, window: int | None) -> Settings:
    if (listed := settings["per_layer_config"]) is None:
        own = {} if window else {"head_dim": settings["global_head_dim"]}
        if not window and settings.flag("attention_k_eq_v"):
            heads = settings.count("num_key_value_heads")
            own["num_key_value_heads"] = settings.count("num_global_key_value_heads", heads)
        return Settings(settings | own)
    is_sound = isinstance(listed, dict) and all(
        key.isdecimal() and isinstance(x, dict) and x.keys() <= {"head_dim", "num_key_value_heads"}
        for key, x in listed.items()
    )
    if not is_sound:
        raise ValueError(
            "per_layer_config may set only head_dim and num_key_value_heads, by layer."
        )
    return Settings(settings | {int(key): x for key, x in listed.items()}.get(layer, {}))


def _feed_forward(settings: Settings, is_sharing: bool) -> Stage:
    is_double = is_sharing and settings.flag("use_double_wide_mlp")
    after = {"output_norm": "post_feedforward_layernorm"}
    width = settings.count("intermediate_size") * (1 + is_double)
    before = "pre_feedforward_layernorm"
    dense = mlp(settings, "hidden_activation", intermediate=width, input_norm=before, **after)
    if not settings.flag("enable_moe_block"):
        return dense
    router = Router(settings.count("top_k_experts"))
    keys = "moe_intermediate_size", "hidden_activation"
    return experts(settings, router, *keys, ExpertsBesideMLP, shared=dense, **after)
