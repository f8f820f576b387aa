"""LFM2: short convolutions in most layers, and attention in the rest."""

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, common, decoder, mlp
from jaxint4.models.families.settings import Settings
from jaxint4.models.names import Names
from jaxint4.models.stages.recurrent import ShortConvolution

ARCHITECTURE = "Lfm2ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": True,
}
_RENAMED = {
    "norm": "embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "self_attn.out_proj",
    "q_norm": "self_attn.q_layernorm",
    "k_norm": "self_attn.k_layernorm",
    "gate_proj": "feed_forward.w1",
    "down_proj": "feed_forward.w2",
    "up_proj": "feed_forward.w3",
    "in_proj": "conv.in_proj",
    "conv": "conv.conv",
    "conv_bias": "conv.conv.bias",
}


def config(settings: Settings) -> Config:
    is_tied = settings.get("tie_embedding", settings["tie_word_embeddings"])
    settings = Settings(
        settings, rms_norm_eps=settings.number("norm_eps"), tie_word_embeddings=is_tied
    )
    listed = settings.layers_in("full_attn_idxs")
    convolves = settings.per_layer(
        "layer_types", ("full_attention", "conv"), lambda x: listed is not None and x not in listed
    )
    convolution = ShortConvolution(
        length=settings.count("conv_L_cache"),
        **common(settings, "conv_bias", ("in_proj", "o_proj")),
    )
    feed_forward = mlp(settings, intermediate=_intermediate(settings))
    mixers = (convolution if one else attention(settings, qk_norm=True) for one in convolves)
    recurrent = frozenset(layer for layer, one in enumerate(convolves) if one)
    names = Names(tuple(_RENAMED.items()), (("o_proj", "conv.out_proj"),), recurrent)
    return decoder(settings, ((mixer, feed_forward) for mixer in mixers), names=names)


def _intermediate(settings: Settings) -> int:
    width = settings.count("block_ff_dim" if "block_ff_dim" in settings else "intermediate_size")
    if not settings.flag("block_auto_adjust_ff_dim"):
        return width
    if settings["block_ffn_dim_multiplier"] is None:
        return 2 * width // 3
    width = int(settings.number("block_ffn_dim_multiplier") * (2 * width // 3))
    return width + -width % settings.count("block_multiple_of")
