"""The decoder: one definition for float and quantized weights."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxint4.core.arrays.lora import LoraArray
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.arrays.sharding import by_sequence, placed_mesh
from jaxint4.core.formats.format import Format
from jaxint4.core.platform import default_platform
from jaxint4.models.block import Block, build_block
from jaxint4.models.config import Config
from jaxint4.models.files import Files
from jaxint4.models.layers import Norm, soft_capped
from jaxint4.models.names import EMBEDDING, HEAD, PER_LAYER_EMBEDDING, TABLES, path_in
from jaxint4.models.stage import Context, Stream
from jaxint4.ops.attention.cache import cache_type
from jaxint4.ops.matmul.api import matmul
from jaxint4.ops.matmul.product import Weight

# For each block, the state of each of its stages.
Cache = tuple[tuple[Any, ...], ...]
PerToken = Int[Array, "batch time"]
Tokens = PerToken | np.ndarray | Sequence[Sequence[int]]
_STATIC = {"static": True}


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
        embed_tokens_per_layer: Gemma 4's embedding for each layer, [vocab, layers * width]. A
            projection of the ordinary embedding is normalized and added to it.
    """

    embed_tokens: Weight
    layers: tuple[Block, ...]
    norm: Array
    lm_head: Weight | None
    config: Config = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    files: Files = dataclasses.field(default=Files(), metadata=_STATIC)
    embed_tokens_per_layer: Weight | None = None
    per_layer_model_projection: Weight | None = None
    per_layer_projection_norm: Array | None = None

    def __repr__(self) -> str:
        return f"Model({self.config}, layers={len(self.layers)}, dtype={self.dtype})"

    def __call__(
        self,
        tokens: Tokens,
        positions: PerToken | None = None,
        segments: PerToken | None = None,
        *,
        cache: DTypeLike | None = None,
    ) -> Float[Array, "batch time vocab"]:
        """Returns float32 logits. See `hidden` for the arguments."""
        return self.logits(self.hidden(tokens, positions, segments, cache=cache))

    @property
    def head(self) -> Weight:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    @property
    def weight_dtype(self) -> np.dtype:
        """The type of the linear layers' weights, or the type that they had before quantizing."""
        return next(iter(self.layers[0].kernels.values())).dtype

    @property
    def mesh(self) -> Mesh | None:
        """What the weights are spread over; None on one device, and under `jit`."""
        return placed_mesh(self.norm)

    def hidden(
        self,
        tokens: Tokens,
        positions: PerToken | None = None,
        segments: PerToken | None = None,
        *,
        remat: bool = False,
        cache: DTypeLike | None = None,
    ) -> Stream:
        """Returns the final hidden states, which the LM head reads.

        Args:
            positions: By default 0, 1, 2 and so on.
            segments: For packed rows. A token sees only earlier ones with its own number.
            remat: Keep only each block's input for the backward pass.
            cache: Read keys and values through a cache of this type, as generation would.
        """
        tokens = self.check_tokens(tokens)
        if cache is not None and not (positions is None and segments is None):
            raise ValueError("A cache holds one sequence a row: give no positions or segments.")
        if positions is None:
            self.check_length(tokens.shape[1], "The input")
            counted = np.broadcast_to(np.arange(tokens.shape[1], dtype=np.int32), tokens.shape)
            positions = cast(Array, counted)  # concrete even under `jit`
        run = jax.checkpoint(Block.__call__) if remat else Block.__call__
        x, context = self.embed(tokens), Context(jnp.asarray(positions), segments)
        for block in self.at_positions(positions).layers:
            if cache is None:
                x = run(block, x, context)
            else:
                empty = block.init_state(len(tokens), tokens.shape[1], cache_type(cache))
                x, _ = block.step(x, context, empty)
        return self.final_norm(x)

    def step(
        self, tokens: PerToken, positions: PerToken, cache: Cache, valid: Array | None = None
    ) -> tuple[Stream, Cache]:
        """Like `hidden`, for tokens that follow those in the cache, which is donated.

        Args:
            valid: bool[batch, time]: False for any padding at the end of a row.
        """
        x, written = self.embed(tokens), []
        for block, layer in zip(self.layers, cache, strict=True):
            x, layer = block.step(x, Context(positions, valid=valid), layer)
            written.append(layer)
        return self.final_norm(x), tuple(written)

    def empty_cache(self, batch: int, slots: int, cache: DTypeLike | None = None) -> Cache:
        """`cache` is "int8" or a float type; by default, that of the activations."""
        dtype = self.dtype if cache is None else cache_type(cache)
        return tuple(block.init_state(batch, slots, dtype) for block in self.layers)

    def cache_bytes(self, batch: int, slots: int, cache: DTypeLike | None = None) -> int:
        dtype = self.dtype if cache is None else cache_type(cache)
        sizes = dict[Any, int]()
        for block in self.layers:
            if block.stages not in sizes:
                empty = functools.partial(Block.init_state, batch=batch, slots=slots, dtype=dtype)
                leaves = jax.tree.leaves(jax.eval_shape(empty, block))
                sizes[block.stages] = sum(x.size * x.dtype.itemsize for x in leaves)
        return sum(sizes[stages] for stages in self.config.blocks)

    def can_rewind(self, written: int, kept: int) -> bool:
        """Whether a cache that has seen `written` tokens can continue after the first `kept`."""
        return all(x.can_rewind(written, kept) for stages in self.config.blocks for x in stages)

    def embed(self, tokens: PerToken) -> Stream:
        config = self.config
        x = _look_up(self.embed_tokens, tokens, config.embedding_scale, self.dtype)
        parts = (
            [x, jnp.zeros((*tokens.shape, config.shared_channels), x.dtype)]
            if config.shared_channels
            else [x]
        )
        if width := config.per_layer_width:
            own = _look_up(self.embed_tokens_per_layer, tokens, width**0.5, self.dtype)
            weights = self.per_layer_model_projection, self.per_layer_projection_norm
            parts.append(_per_layer_inputs(x, own, *weights, config.blocks[0][0].norm))
        return jnp.concatenate(parts, -1) if parts[1:] else x

    def at_length(self, length: int) -> "Model":
        """Returns the model for a sequence this long: LongRoPE has two sets of factors."""
        if not self.config.longest_blocks:
            return self
        first = self.config.blocks[0]
        return self if tuple(x.at_length(length) for x in first) == first else self._longest

    def at_positions(self, positions: Any) -> "Model":
        """As `at_length`. Under `jit`, the length is that of a row."""
        if not self.config.longest_blocks:
            return self
        is_traced = isinstance(positions, jax.core.Tracer)
        return self.at_length(positions.shape[1] if is_traced else int(positions.max()) + 1)

    @functools.cached_property
    def _longest(self) -> "Model":
        """Kept, since a `Memory` knows its model by identity."""
        pairs = zip(self.config.longest_blocks or (), self.layers, strict=True)
        return self.with_blocks(tuple(Block(stages, block.weights) for stages, block in pairs))

    def final_norm(self, x: Array) -> Array:
        """Includes any scale on the logits, so that they are a plain product with the head."""
        return _final_norm(x, self.norm, self.config.blocks[-1][-1].norm, self.config.logit_scale)

    def logits(self, hidden: Float[Array, "*batch hidden"]) -> Float[Array, "*batch vocab"]:
        plain = matmul(hidden, self.head, transpose=True, out_dtype=jnp.float32)
        return soft_capped(plain, self.config.logit_cap)

    def with_blocks(self, blocks: Any) -> "Model":
        return dataclasses.replace(self, layers=blocks)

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
    dtype: DTypeLike | None = None,
    files: Files | None = None,
) -> Model:
    """Assembles a model, asking for each weight in turn as `weight(path, shape)`.

    Without `dtype`, the activations take the default type for those weights.
    """

    def block(index: int) -> Block:
        return build_block(config.blocks[index], lambda x, shape: weight(path_in(index, x), shape))

    table = (config.vocab, config.hidden)
    model = Model(
        weight(EMBEDDING, table),
        tuple(map(block, range(len(config.blocks)))),
        weight("norm", table[1:]),
        None if config.tied else weight(HEAD, table),
        config,
        np.dtype(np.float32 if dtype is None else dtype),
        files or Files(),
    )
    if width := config.per_layer_width:
        widths = len(config.blocks) * width
        shapes = {
            PER_LAYER_EMBEDDING: (config.vocab, widths),
            "per_layer_model_projection": (widths, config.hidden),
            "per_layer_projection_norm": (width,),
        }
        model = dataclasses.replace(model, **{name: weight(name, x) for name, x in shapes.items()})
    if dtype is None:
        return dataclasses.replace(model, dtype=default_dtype(model.weight_dtype))
    return model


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


@functools.partial(jax.jit, static_argnames=("norm", "scale"))
def _final_norm(x: Array, weight: Array, norm: Norm, scale: float) -> Array:
    return norm(x[..., : len(weight)], weight) * scale


@functools.partial(jax.jit, static_argnames="norm")
def _per_layer_inputs(x: Array, own: Array, projection: Weight, weight: Array, norm: Norm) -> Array:
    projected = matmul(x, projection, transpose=True) * x.shape[-1] ** -0.5
    normed = norm(projected.reshape(*x.shape[:2], -1, len(weight)), weight)
    return (normed.reshape(own.shape) + own) * 0.5**0.5
