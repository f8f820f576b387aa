"""Llama, whose stages the other families vary."""

from collections.abc import Iterable
from typing import Any

from jaxint4.models.config import Config
from jaxint4.models.families import rope as ropes
from jaxint4.models.families.settings import Settings
from jaxint4.models.layers import Norm
from jaxint4.models.stage import Stage
from jaxint4.models.stages import attention as attention_stage
from jaxint4.models.stages import mlp as mlp_stage
from jaxint4.models.stages.attention import SelfAttention
from jaxint4.models.stages.experts import SHARED_LINEARS, Experts, Router
from jaxint4.models.stages.mlp import GatedMLP
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.rope import Rope

ARCHITECTURE = "LlamaForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048}


def config(settings: Settings) -> Config:
    return decoder(settings, ((attention(settings), mlp(settings)) for _ in settings.windows()))


def decoder(settings: Settings, blocks: Iterable[tuple[Stage, ...]], **fields: Any) -> Config:
    sizes = settings.count("vocab_size"), ropes.context(settings)
    is_tied = settings.flag("tie_word_embeddings")
    return Config(settings["model_type"], *sizes, tuple(blocks), is_tied, **fields)


def attention(
    settings: Settings,
    window: int | None = None,
    scale: float | None = None,
    rope: Rope | None = None,
    rope_keys: tuple[str, ...] = (),
    has_sinks: bool = False,
    kind: type[SelfAttention] = SelfAttention,
    **fields: Any,
) -> SelfAttention:
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    head_dim = settings.count("head_dim", settings.count("hidden_size") // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(
            f"config.json needs num_attention_heads ({heads}) to be a multiple of "
            f"num_key_value_heads ({kv_heads}), and head_dim ({head_dim}) to be even."
        )
    scale, rope = scale or head_dim**-0.5, rope or ropes.read(settings, head_dim, window, rope_keys)
    own = Attention(heads, kv_heads, head_dim, scale, rope, window, has_sinks)
    return kind(
        attention=own, **common(settings, "attention_bias", attention_stage.LINEARS) | fields
    )


def mlp(settings: Settings, activation_key: str = "hidden_act", **fields: Any) -> GatedMLP:
    own = common(settings, "mlp_bias", mlp_stage.LINEARS) | fields
    own["intermediate"] = own.get("intermediate") or settings.count("intermediate_size")
    return GatedMLP(activation=activation(settings, activation_key), **own)


def shared_expert(settings: Settings, intermediate: int) -> GatedMLP:
    return mlp(settings, intermediate=intermediate, layers=SHARED_LINEARS, input_norm=None)


def experts(
    settings: Settings,
    router: Router,
    width_key: str = "moe_intermediate_size",
    activation_key: str = "hidden_act",
    kind: type[Experts] = Experts,
    **fields: Any,
) -> Experts:
    # A config that transformers has saved again may have the first key in place of its own.
    keys = [
        key for key in ("num_local_experts", "num_experts", "n_routed_experts") if key in settings
    ]
    count, (groups, kept) = settings.count([*keys, "num_experts"][0]), router.groups or (1, 1)
    if count % groups or not router.active <= count // groups * kept <= count:
        raise ValueError(
            f"config.json has each token choose {router.active} of {count} experts"
            f"{f', in {kept} of {groups} equal groups' * (groups > 1)}, which cannot be done."
        )
    sizes = {"count": count, "intermediate": settings.count(width_key)}
    own: dict[str, Any] = common(settings) | sizes | fields
    return kind(router=router, activation=activation(settings, activation_key), **own)


def activation(settings: Settings, key: str) -> str:
    if (name := str(settings[key])) not in mlp_stage.ACTIVATIONS:
        raise ValueError(
            f"The activation {name!r} is not one of {', '.join(mlp_stage.ACTIVATIONS)}."
        )
    return name


def common(settings: Settings, bias_key: str = "", linears: tuple[str, ...] = ()) -> dict[str, Any]:
    """The fields that every stage has."""
    return {
        "hidden": settings.count("hidden_size"),
        "norm": Norm(settings.number("rms_norm_eps")),
        "biases": linears if settings.flag(bias_key) else (),
    }
