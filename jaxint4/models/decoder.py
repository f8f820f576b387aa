"""The decoder: one definition for float and quantized weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxint4.core.array import QuantizedArray
from jaxint4.core.format import Format
from jaxint4.core.lora import LoraArray
from jaxint4.core.nearest import quantize_array
from jaxint4.core.packing import default_platform
from jaxint4.core.sharding import by_sequence, placed_mesh
from jaxint4.models.block import Block, Linear, rms_norm
from jaxint4.models.cache import LayerCache, cache_type
from jaxint4.models.config import Config
from jaxint4.models.files import Files
from jaxint4.ops.matmul import matmul
from jaxint4.ops.product import Weight

Cache = tuple[LayerCache, ...]
TABLES = ("embed_tokens", "lm_head")
_STATIC = {"static": True}
_rms_norm = jax.jit(rms_norm, static_argnames="norm")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A causal language model. It is a pytree, with paths such as `layers/3/q_proj/kernel`.

    Outside `jit` it runs one compiled block after another, so a new shape compiles one layer.

    Attributes:
        embed_tokens: [vocab, hidden].
        lm_head: [vocab, hidden], or None when tied to the embedding.
        dtype: The type of activations, and by default of the cache. Weights keep their own.
        files: The configuration and tokenizer that the model came with.
    """

    embed_tokens: Weight
    layers: tuple[Block, ...]
    norm: Array
    lm_head: Weight | None
    config: Config = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    files: Files = dataclasses.field(default=Files(), metadata=_STATIC)

    def __repr__(self) -> str:
        return f"Model({self.config}, layers={len(self.layers)}, dtype={self.dtype})"

    def __call__(
        self,
        tokens: Any,
        positions: Array | None = None,
        segments: Array | None = None,
        *,
        cache: DTypeLike | None = None,
    ) -> Array:
        """Returns float32 logits [batch, time, vocab]. See `hidden` for the arguments."""
        return self.logits(self.hidden(tokens, positions, segments, cache=cache))

    @property
    def head(self) -> Weight:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    @property
    def mesh(self) -> Mesh | None:
        """What the weights are spread over; None on one device, and under `jit`."""
        return placed_mesh(self.norm)

    def hidden(
        self,
        tokens: Any,
        positions: Array | None = None,
        segments: Array | None = None,
        *,
        remat: bool = False,
        cache: DTypeLike | None = None,
    ) -> Array:
        """Returns the normalized states [batch, time, hidden] that the head reads.

        Args:
            tokens: int[batch, time].
            positions: int[batch, time]; by default 0, 1, 2 and so on.
            segments: int[batch, time]. A token sees only earlier ones with its own number.
            remat: Keep only each block's input for the backward pass.
            cache: Read keys and values through a cache of this type, as generation would.
        """
        tokens = self.check_tokens(tokens)
        if cache is not None and not (positions is None and segments is None):
            raise ValueError("A cache holds one sequence a row: give no positions or segments.")
        if positions is None:
            self.check_length(tokens.shape[1], "The input")
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        run = jax.checkpoint(Block.__call__) if remat else Block.__call__
        x = self.embed(tokens)
        for block in self.layers:
            if cache is None:
                x = run(block, x, positions, segments)
            else:
                empty = block.empty_cache(len(tokens), tokens.shape[1], cache_type(cache))
                x, _ = block.step(x, positions, empty)
        return self.final_norm(x)

    def step(self, tokens: Array, positions: Array, cache: Cache) -> tuple[Array, Cache]:
        """Like `hidden`, for tokens that follow those in the cache, which is donated."""
        x, written = self.embed(tokens), []
        for block, layer in zip(self.layers, cache, strict=True):
            x, layer = block.step(x, positions, layer)
            written.append(layer)
        return self.final_norm(x), tuple(written)

    def empty_cache(self, batch: int, slots: int, cache: DTypeLike | None = None) -> Cache:
        """`cache` is "int8" or a float type; by default, that of the activations."""
        dtype = self.dtype if cache is None else cache_type(cache)
        return tuple(block.empty_cache(batch, slots, dtype) for block in self.layers)

    def embed(self, tokens: Array) -> Array:
        return _look_up(self.embed_tokens, tokens, self.config.embedding_scale, self.dtype)

    def final_norm(self, x: Array) -> Array:
        return _rms_norm(x, self.norm, self.config.blocks[-1].norm)

    def logits(self, hidden: Array) -> Array:
        return matmul(hidden, self.head, transpose=True, out_dtype=jnp.float32)

    def untied(self) -> "Model":
        """Returns the same model with a head of its own, which can then change alone."""
        if self.lm_head is not None:
            return self
        return dataclasses.replace(
            self,
            lm_head=self.embed_tokens,
            config=dataclasses.replace(self.config, tied=False),
            files=self.files.with_config(tie_word_embeddings=False),
        )

    def with_quantized_tables(self, fmt: Format) -> "Model":
        """Returns the model with its embedding and output head quantized too."""
        tables: dict[str, Any] = {
            name: quantize_array(table, fmt, axes=1, name=name)
            for name in TABLES
            if isinstance(table := getattr(self, name), Array)
        }
        return dataclasses.replace(self, **tables)

    def check_tokens(self, tokens: Any) -> Array:
        """Returns int32[batch, time], or raises. Traced ids outside the vocabulary give NaN."""
        traced = isinstance(tokens, jax.core.Tracer)
        tokens = tokens if traced else np.asarray(tokens)
        if tokens.ndim != 2 or tokens.size == 0:
            raise ValueError(f"Tokens must be [batch, time] and not empty; got {tokens.shape}.")
        if not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise TypeError(f"Tokens must be integers, got {tokens.dtype}.")
        if not traced and (outside := tokens[(tokens < 0) | (tokens >= self.config.vocab)]).size:
            raise ValueError(
                f"Token {outside[0]} is outside the model's vocabulary of {self.config.vocab}. "
                "Is this the model's own tokenizer?"
            )
        return jnp.asarray(tokens.astype(np.int32))

    def check_length(self, length: int, what: str) -> None:
        if length > self.config.context:
            raise ValueError(
                f"{what} has {length} tokens, but the model's context holds {self.config.context}."
            )


def build_model(
    config: Config,
    weight: Callable[[str, tuple[int, ...]], Any],
    dtype: DTypeLike,
    files: Files | None = None,
) -> Model:
    """Assembles a model, asking for each weight in turn as `weight(path, shape)`."""

    def block(index: int) -> Block:
        settings, parts = config.blocks[index], dict[str, Any]()
        for name, shape in settings.linear_shapes().items():
            path = f"layers/{index}/{name}"
            bias = weight(f"{path}/bias", shape[1:]) if name in settings.biases else None
            parts[name] = Linear(weight(f"{path}/kernel", shape), bias)
        widths = settings.norm_widths().items()
        norms = {name: weight(f"layers/{index}/{name}", (width,)) for name, width in widths}
        return Block(settings, **parts, **norms)

    table = (config.vocab, config.hidden)
    return Model(
        weight("embed_tokens", table),
        tuple(map(block, range(len(config.blocks)))),
        weight("norm", table[1:]),
        None if config.tied else weight("lm_head", table),
        config,
        np.dtype(dtype),
        files or Files(),
    )


def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Returns the path and shape of every weight."""
    shapes: dict[str, tuple[int, ...]] = {}
    build_model(config, shapes.setdefault, np.float32)
    return shapes


def default_dtype(weights: np.dtype) -> np.dtype:
    """The activations' type. A CPU decodes as fast in float32, which loses nothing."""
    if default_platform() == "tpu" and weights == np.float16:  # which a TPU only emulates
        return np.dtype(jnp.bfloat16)
    return np.dtype(np.float32) if default_platform() == "cpu" else weights


@functools.partial(jax.jit, static_argnames=("scale", "dtype"))
def _look_up(table: Weight, tokens: Array, scale: float, dtype: np.dtype) -> Array:
    rows = table.take(tokens) if isinstance(table, QuantizedArray | LoraArray) else table[tokens]
    known = (tokens >= 0) & (tokens < table.shape[0])
    return by_sequence(jnp.where(known[..., None], rows.astype(dtype) * scale, jnp.nan))
