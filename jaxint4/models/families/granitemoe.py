"""Granite MoE: dense Granite's multipliers, with experts in every layer."""

import functools

from jaxint4.models.config import Config
from jaxint4.models.families import granite
from jaxint4.models.families.llama import experts
from jaxint4.models.families.settings import Settings
from jaxint4.models.names import Names
from jaxint4.models.stages.experts import DOWN, GATE_UP, ROUTER, Router

ARCHITECTURE = "GraniteMoeForCausalLM"
DEFAULTS = granite.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
_RENAMED = {
    "experts": "block_sparse_moe.experts",
    GATE_UP: "block_sparse_moe.input_linear.weight",
    DOWN: "block_sparse_moe.output_linear.weight",
    ROUTER: "block_sparse_moe.router.layer",
}


def config(settings: Settings) -> Config:
    router = Router(settings.count("num_experts_per_tok"))
    feed_forward = functools.partial(experts, router=router, width_key="intermediate_size")
    return granite.config(settings, feed_forward, Names(tuple(_RENAMED.items()), stacks="stacked"))
