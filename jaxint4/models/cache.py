"""The cache of keys and values: what it holds, and how large it is."""

import functools
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxint4.core.rotation import rotate
from jaxint4.models.config import Attention, BlockConfig, Config

CacheType = Literal["float32", "bfloat16", "float16", "int8"]
SLOTS_PER_BLOCK = 128
LARGEST_CODE = 127
_FEWEST_SLOTS = 512  # over the whole batch


class LayerCache(NamedTuple):
    """Keys after the rotary embedding, and values: [batch, kv_heads, slots, head_dim].

    Slot i holds position i. In 8 bits, a value is `code * scale`, and `spread(key)` is
    `code * scale + centre`.

    Attributes:
        key_scales, value_scales: bfloat16[batch, kv_heads, slots], in 8 bits only.
        centres: float32[batch, kv_heads, blocks, head_dim]: what the keys' bias, if there is one,
            adds on average in each block of slots. It can be a hundred times the rest of the key.
    """

    keys: Array
    values: Array
    key_scales: Array | None = None
    value_scales: Array | None = None
    centres: Array | None = None

    @property
    def slots(self) -> int:
        return self.keys.shape[2]

    @property
    def is_quantized(self) -> bool:
        return self.key_scales is not None


def cache_type(name: DTypeLike) -> np.dtype:
    known = get_args(CacheType)
    found = name if isinstance(name, str) else np.dtype(name).name
    if found not in known:
        raise ValueError(f"cache must be one of {', '.join(known)}; got {found!r}.")
    return jnp.dtype(found)


def empty_cache(
    config: Attention, batch: int, slots: int, dtype: DTypeLike, key_bias: Array | None = None
) -> LayerCache:
    shape = (batch, config.kv_heads, _round_up(slots, SLOTS_PER_BLOCK), config.head_dim)
    keys, values = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
    if keys.dtype != jnp.int8:
        return LayerCache(keys, values)
    key_scales, value_scales = (jnp.zeros(shape[:3], jnp.bfloat16) for _ in range(2))
    centres = None if key_bias is None else _centres(key_bias, config, shape)
    return LayerCache(keys, values, key_scales, value_scales, centres)


def slots_for(length: int, batch: int = 1, context: int | None = None) -> int:
    """Rounds up to one of two sizes for each doubling, since each size compiles its own step."""
    unit = max(SLOTS_PER_BLOCK, _FEWEST_SLOTS >> (batch - 1).bit_length())
    slots = _round_up(length, max(unit, (1 << (length - 1).bit_length()) // 4))
    return slots if context is None else min(slots, _round_up(context, SLOTS_PER_BLOCK))


def cache_bytes(config: Config, context: int, batch: int, dtype: DTypeLike) -> int:
    """Returns what generation allocates for `batch` sequences of `context` tokens."""
    slots = slots_for(context, batch, max(context, config.context))

    @functools.cache
    def one(block: BlockConfig) -> int:
        width = block.attention.kv_heads * block.attention.head_dim
        bias = jax.ShapeDtypeStruct((width,), np.float32) if block.has_plain_key_bias else None
        make = functools.partial(empty_cache, block.attention, batch, slots, cache_type(dtype))
        return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(jax.eval_shape(make, bias)))

    return sum(map(one, config.blocks))


def spread(heads: Array) -> Array:
    """Rotates queries or keys so that no channel stands out, which leaves their products alone."""
    return rotate(heads, spread_block(heads.shape[-1]), -1)


def spread_block(head_dim: int) -> int:
    """The largest power of two that divides a head."""
    return head_dim & -head_dim


def write(cache: LayerCache, keys: Array, values: Array, positions: Array) -> LayerCache:
    """Stores [batch, kv_heads, time, head_dim] at [batch, time], or nowhere if outside."""
    rows, heads = (index[..., None] for index in jnp.ogrid[: len(keys), : keys.shape[1]])
    new = {"keys": keys, "values": values}
    if cache.is_quantized:
        keys = spread(keys)
        if cache.centres is not None:
            keys -= cache.centres[rows, heads, positions[:, None] // SLOTS_PER_BLOCK]
        new["keys"], new["key_scales"] = _to_codes(keys)
        new["values"], new["value_scales"] = _to_codes(values.astype(jnp.float32))

    def put(old: Array, part: Array) -> Array:
        at = old.at[rows, heads, positions[:, None]]
        return at.set(part.astype(old.dtype), mode="drop", unique_indices=True)

    return cache._replace(**{name: put(getattr(cache, name), part) for name, part in new.items()})


@functools.partial(jax.jit, donate_argnames="cache")
def insert(cache: LayerCache, part: LayerCache, row: int) -> LayerCache:
    """Copies the slots of another cache that this one has room for, from `row` on."""

    def one(whole: Array, some: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, some[:, :, : whole.shape[2]], row, 0)

    return jax.tree.map(one, cache, part)


@jax.jit
def take_rows(cache: LayerCache, rows: Array) -> LayerCache:
    return jax.tree.map(lambda whole: whole[rows], cache)


def replacing(old: LayerCache, new: LayerCache) -> LayerCache:
    """Frees a layer as soon as it is copied, so that two whole caches are never held."""
    jax.block_until_ready(new)
    for array in jax.tree.leaves(old):
        array.delete()
    return new


def _to_codes(heads: Array) -> tuple[Array, Array]:
    # The sum keeps a NaN that XLA's maximum may drop.
    largest = jnp.abs(heads).max(-1) + (heads * 0).sum(-1)
    # A plain cast there and back may be skipped, and the codes must suit the scale as stored.
    scales = lax.reduce_precision(largest / LARGEST_CODE, exponent_bits=8, mantissa_bits=7)
    steps = jnp.maximum(scales, np.finfo(np.float32).tiny)[..., None]
    return jnp.clip(jnp.round(heads / steps), -LARGEST_CODE, LARGEST_CODE), scales


def _centres(bias: Array, config: Attention, shape: tuple[int, ...]) -> Array:
    batch, heads, slots, dim = shape
    blocks = slots // SLOTS_PER_BLOCK
    # The mean of a turning pair lies where it is halfway, and is shorter the further it turns.
    turns = np.tile(config.rope.frequencies(dim), 2) / (2 * np.pi)
    mean = bias.reshape(heads, dim).astype(jnp.float32) * np.sinc(turns * SLOTS_PER_BLOCK)
    middles = (jnp.arange(blocks)[None] + 0.5) * SLOTS_PER_BLOCK
    turned = config.rope(jnp.broadcast_to(mean, (1, blocks, heads, dim)), middles)
    return jnp.broadcast_to(spread(turned).swapaxes(1, 2), (batch, heads, blocks, dim))


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
