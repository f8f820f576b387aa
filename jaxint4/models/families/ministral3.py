"""Ministral 3's text model: Mistral with YaRN, and queries that grow with their position."""

from jaxint4.models.config import Config
from jaxint4.models.families import rope
from jaxint4.models.families.llama import attention, decoder, mlp
from jaxint4.models.families.settings import Settings

ARCHITECTURE = "Ministral3ForCausalLM"
DEFAULTS = {
    "max_position_embeddings": 262144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
}
_BETA = "llama_4_scaling_beta"


def config(settings: Settings) -> Config:
    own = rope.parameters(settings)
    growth = own.number(_BETA), own.count("original_max_position_embeddings")
    windows = settings.windows(lambda _: settings.get("sliding_window") is not None)
    mixers = (attention(settings, x, rope_keys=(_BETA,), query_growth=growth) for x in windows)
    return decoder(settings, ((mixer, mlp(settings)) for mixer in mixers))
