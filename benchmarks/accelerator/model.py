"""Decodes a model of Llama-3 8B's shape, with random weights, through the generation loop."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxint4 as j4
from benchmarks.accelerator.cases import FORMATS
from jaxint4.generation.decoding import decode
from jaxint4.generation.sampling import Sampler
from jaxint4.models.config import Config
from jaxint4.models.decoder import build_model
from jaxint4.models.families import parse_config
from jaxint4.models.stages.attention import SelfAttention
from jaxint4.models.stages.mlp import GatedMLP
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.rope import Rope

BLOCK = (
    SelfAttention(hidden=4096, attention=Attention(32, 8, 128, 128**-0.5, Rope(5e5))),
    GatedMLP(hidden=4096, intermediate=14336),
)
LLAMA_8B = Config("llama", vocab=128256, context=8192, blocks=(BLOCK,) * 32)
QWEN3_30B = parse_config(
    {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "head_dim": 128,
        "norm_topk_prob": True,
    }
)
PROMPT, STEPS = 128, 256


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_weight(seed: int, shape: tuple[int, ...], fmt: j4.Format | None) -> Any:
    dense = jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) / math.sqrt(shape[-2])
    return j4.quantize(dense, fmt) if fmt else dense


def random_model(fmt: j4.Format | None, config: Config = LLAMA_8B) -> j4.Model:
    seeds = iter(range(1000))

    def weight(path: str, shape: tuple[int, ...]) -> Any:
        if len(shape) == 1:
            return jnp.ones(shape, jnp.bfloat16)
        return random_weight(next(seeds), shape, fmt if path.endswith("kernel") else None)

    return build_model(config, weight, jnp.bfloat16)


def prepare(name: str) -> Callable[[], dict[str, float]]:
    model = (
        random_model(j4.INT4, QWEN3_30B) if name == "experts" else random_model(FORMATS.get(name))
    )
    measure(model)  # compiles
    return lambda: sorted((measure(model) for _ in range(3)), key=lambda run: run["gb_per_second"])[
        1
    ]


def bytes_per_token(model: j4.Model) -> float:
    """The weights that one token reads: of the experts, only those that it is sent to."""
    read = sum(leaf.nbytes for leaf in jax.tree.leaves((model.layers, model.head)))
    for block in model.layers:
        for site in (site for _, site in block.sites if site.experts):
            read -= block.kernels[site.layers[0]].nbytes * (1 - site.active / site.experts)
    return read


def measure(model: j4.Model) -> dict[str, float]:
    """Tokens per second after the first two, and the rate at which that reads the weights."""
    tokens = decode(model, [list(range(PROMPT))], STEPS + 2, Sampler())
    next(tokens), next(tokens)
    start = time.perf_counter()
    rate = sum(1 for _ in tokens) / (time.perf_counter() - start)
    read = bytes_per_token(model)
    return {"tokens_per_second": round(rate, 1), "gb_per_second": round(rate * read / 1e9)}
