"""Lowers a QLoRA step of Llama-3 70B for a TPU slice, and counts bytes. It allocates nothing.

python -m benchmarks.tpu.llama70b --chip v5e --data 4 --model 4
"""

import argparse
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh

import jaxint4 as j4
from benchmarks.tpu import abstract
from jaxint4.core.arrays.lora import is_lora
from jaxint4.models.config import Config
from jaxint4.models.decoder import build_model
from jaxint4.models.stages.attention import SelfAttention
from jaxint4.models.stages.mlp import GatedMLP
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.rope import Rope
from jaxint4.train.loss import next_token_loss

BLOCK = (
    SelfAttention(hidden=8192, attention=Attention(64, 8, 128, 128**-0.5, Rope(5e5))),
    GatedMLP(hidden=8192, intermediate=28672),
)
RANK, TOKENS = 16, 2048
OPTIMIZER = optax.adamw(2e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", choices=abstract.KINDS, default="v5e")
    parser.add_argument("--data", type=int, default=4)
    parser.add_argument("--model", type=int, default=4)
    args = parser.parse_args()
    mesh = abstract.mesh_of(args.chip, args.data, args.model)
    model = described_model(80, mesh)
    text = lower_step(model, mesh)
    adapted = [w for w in jax.tree.leaves(model, is_lora) if is_lora(w)]
    factors = bytes_per_chip([(w.a, w.b) for w in adapted])
    sizes = {
        "NF4 layers": bytes_per_chip([w.base for w in adapted]),
        "all frozen weights": bytes_per_chip(model) - factors,
        f"rank-{RANK} adapters": factors,
        "their gradients and Adam's state": 3 * factors,
        f"kept block inputs, {TOKENS} tokens a row": len(model.layers)
        * TOKENS
        * BLOCK[0].hidden
        * 2,
    }
    print(f"Lowered for {mesh.size} {args.chip} chips, gathering {sorted(gathered(text))}.")
    print(*(f"{size / 1e9:6.2f} GB a chip: {name}" for name, size in sizes.items()), sep="\n")


def described_model(layers: int, mesh: AbstractMesh) -> j4.Model:
    def weight(path: str, shape: tuple[int, ...]) -> Any:
        if not path.endswith("kernel"):
            return jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        factors = (jax.ShapeDtypeStruct(s, "float32") for s in ((shape[0], RANK), (RANK, shape[1])))
        return j4.LoraArray(abstract.weight(*shape, j4.NF4), *factors, scale=2.0)

    config = Config("llama", vocab=128256, context=8192, blocks=(BLOCK,) * layers)
    return j4.shard(build_model(config, weight, jnp.bfloat16), mesh)


def lower_step(model: j4.Model, mesh: AbstractMesh) -> str:
    def step(model: j4.Model, state: Any, tokens: jax.Array) -> Any:
        trainable, frozen = j4.partition(model)
        loss, gradients = jax.value_and_grad(
            lambda t: next_token_loss(j4.combine(t, frozen), tokens, remat=True)[0]
        )(trainable)
        updates, state = OPTIMIZER.update(gradients, state, trainable)
        return loss, optax.apply_updates(trainable, updates), state

    state = jax.eval_shape(lambda model: OPTIMIZER.init(j4.partition(model)[0]), model)
    tokens = jax.ShapeDtypeStruct((mesh.shape["data"], TOKENS), jnp.int32)
    return abstract.lower(step, mesh, model, state, tokens)


def bytes_per_chip(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in leaves)


def gathered(text: str) -> set[str]:
    """The rank and type of each array that the products gather."""
    shapes = re.findall(r"stablehlo\.all_gather.*-> tensor<(\S+)>", text)
    return {f"{shape.count('x')}-D {shape.rpartition('x')[2]}" for shape in shapes}


if __name__ == "__main__":
    main()
