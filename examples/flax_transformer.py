"""Quantizes a transformer made of Flax's own layers, and teaches its adapters a new task."""

from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jaxint4 as j4

VOCAB, WIDTH, TIME = 16, 64, 8


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.before, self.after = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.before(x))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.after(x)))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(TIME, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(Block(rngs), Block(rngs))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.embed.attend(self.blocks(self.embed(tokens) + self.positions(np.arange(TIME))))


def loss(model: Transformer, tokens: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens), targets).mean()


def train(model: Transformer, task: Any, trains: type) -> None:
    optimizer = nnx.Optimizer(model, optax.adam(2e-3), wrt=trains)
    gradient = nnx.grad(j4.fuse(loss, strict=True), argnums=nnx.DiffState(0, trains))

    @nnx.jit
    def step(model: Transformer, optimizer: nnx.Optimizer, tokens: jax.Array) -> None:
        optimizer.update(model, gradient(model, tokens, task(tokens)))

    model.train()
    for tokens in rng.integers(VOCAB, size=(200, 32, TIME)):
        step(model, optimizer, tokens)
    model.eval()


def try_out(label: str, model: Transformer, task: Any) -> None:
    right = (j4.fuse(model, strict=True)(unseen).argmax(-1) == task(unseen)).mean()
    print(f"{label:8}{right:6.1%} right at {task.__name__}", flush=True)


def reversing(tokens: Any) -> Any:
    return tokens[:, ::-1]


def rolling(tokens: Any) -> Any:
    return jax.numpy.roll(tokens, 1, 1)


rng = np.random.default_rng(0)
unseen = rng.integers(VOCAB, size=(256, TIME))
model = Transformer(nnx.Rngs(0))
train(model, reversing, nnx.Param)
try_out("float", model, reversing)

model = j4.quantize(model, j4.INT4, fn=Transformer.__call__, args=(unseen,))
try_out("4 bits", model, reversing)
try_out("4 bits", model, rolling)

model = j4.add_lora(model, rank=8)
train(model, rolling, nnx.LoRAParam)
try_out("adapted", model, rolling)
