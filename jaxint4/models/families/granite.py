"""Dense Granite: Llama with multipliers on embeddings, scores, branches and logits."""

from jaxint4.models.config import Config
from jaxint4.models.families.llama import attention, decoder, mlp
from jaxint4.models.families.settings import Settings

ARCHITECTURE = "GraniteForCausalLM"
_SCALES = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
DEFAULTS = {"max_position_embeddings": 2048} | dict.fromkeys(_SCALES, 1)


def config(settings: Settings) -> Config:
    embedding, scores, branch, logits = map(settings.number, _SCALES)
    block = attention(settings, scale=scores, multiplier=branch), mlp(settings, multiplier=branch)
    blocks = (block for _ in settings.windows())
    return decoder(settings, blocks, embedding_scale=embedding, logit_scale=1 / logits)
