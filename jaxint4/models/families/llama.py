"""Llama, whose stages the other families vary."""

from collections.abc import Iterable
from typing import Any

from jaxint4.models import attention as attention_stage
from jaxint4.models import mlp as mlp_stage
from jaxint4.models.config import Config
from jaxint4.models.families.settings import Settings
from jaxint4.models.layers import Norm
from jaxint4.models.stage import Stage
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.rope import Rope

ARCHITECTURE = "LlamaForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048}


def config(settings: Settings) -> Config:
    return decoder(settings, ((attention(settings), mlp(settings)) for _ in settings.windows()))


def decoder(settings: Settings, blocks: Iterable[tuple[Stage, ...]], **scales: Any) -> Config:
    sizes = settings.count("vocab_size"), settings.count("max_position_embeddings")
    is_tied = settings.flag("tie_word_embeddings")
    return Config(settings["model_type"], *sizes, tuple(blocks), is_tied, **scales)


def attention(
    settings: Settings,
    window: int | None = None,
    scale: float | None = None,
    rope: Rope | None = None,
    **fields: Any,
) -> Stage:
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    head_dim = settings.count("head_dim", settings.count("hidden_size") // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(
            f"config.json needs num_attention_heads ({heads}) to be a multiple of "
            f"num_key_value_heads ({kv_heads}), and head_dim ({head_dim}) to be even."
        )
    scale, rope = scale or head_dim**-0.5, rope or settings.rope(window)
    shared = _shared(settings, "attention_bias", attention_stage.LINEARS)
    return attention_stage.SelfAttention(
        attention=Attention(heads, kv_heads, head_dim, scale, rope, window), **shared | fields
    )


def mlp(settings: Settings, activation_key: str = "hidden_act", **fields: Any) -> Stage:
    if (activation := str(settings[activation_key])) not in mlp_stage.ACTIVATIONS:
        known = ", ".join(mlp_stage.ACTIVATIONS)
        raise ValueError(f"The activation {activation!r} is not one of {known}.")
    shared = _shared(settings, "mlp_bias", mlp_stage.LINEARS)
    return mlp_stage.GatedMLP(
        intermediate=settings.count("intermediate_size"), activation=activation, **shared | fields
    )


def _shared(settings: Settings, bias_key: str, linears: tuple[str, ...]) -> dict[str, Any]:
    return {
        "hidden": settings.count("hidden_size"),
        "norm": Norm(settings.number("rms_norm_eps")),
        "biases": linears if settings.flag(bias_key) else (),
    }
