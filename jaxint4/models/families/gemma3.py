"""Gemma 3's text model: norms on both sides of each stage, and mostly sliding windows."""

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, decoder, mlp
from jaxint4.models.families.settings import Settings
from jaxint4.models.layers import Norm

ARCHITECTURE = "Gemma3ForCausalLM"
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
}


def config(settings: Settings) -> Config:
    norm = Norm(settings.number("rms_norm_eps"), offset=1.0)
    local = Settings(settings, rope_theta=settings["rope_local_base_freq"], rope_scaling=None)
    mixers = (
        attention(
            local if window else settings,
            window,
            scale=settings.number("query_pre_attn_scalar") ** -0.5,
            norm=norm,
            qk_norm=True,
            output_norm="post_attention_layernorm",
        )
        for window in settings.windows(lambda x: (x + 1) % settings.count("sliding_window_pattern"))
    )
    norms = {"input_norm": "pre_feedforward_layernorm", "output_norm": "post_feedforward_layernorm"}
    blocks = ((x, mlp(settings, "hidden_activation", norm=norm, **norms)) for x in mixers)
    return decoder(settings, blocks, embedding_scale=settings.count("hidden_size") ** 0.5)
