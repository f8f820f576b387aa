"""Dense Granite: Llama with multipliers on embeddings, scores, branches and logits."""

from collections.abc import Callable

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, decoder, mlp
from jaxint4.models.families.settings import Settings
from jaxint4.models.names import Names
from jaxint4.models.stage import Stage

ARCHITECTURE = "GraniteForCausalLM"
_SCALES = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
DEFAULTS = {"max_position_embeddings": 2048} | dict.fromkeys(_SCALES, 1)


def config(
    settings: Settings, feed_forward: Callable[..., Stage] = mlp, names: Names | None = None
) -> Config:
    embedding, scores, branch, logits = map(settings.number, _SCALES)
    mixer = attention(settings, scale=scores, multiplier=branch)
    blocks = ((mixer, feed_forward(settings, multiplier=branch)) for _ in settings.windows())
    scales = {"embedding_scale": embedding, "logit_scale": 1 / logits}
    return decoder(settings, blocks, names=names or Names(), **scales)
