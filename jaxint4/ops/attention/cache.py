"""The cache of keys and values: what it holds, and how large it is."""

from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxint4.core.formats.packing import round_up
from jaxint4.core.formats.rotation import rotate
from jaxint4.ops.attention.config import Attention

CacheType = Literal["float32", "bfloat16", "float16", "int8"]
SLOTS_PER_BLOCK = 128
LARGEST_CODE = 127
RING_MARGIN = 512  # slots beyond a window: room for the tokens of one call, or to go back
_FEWEST_SLOTS = 512  # over the whole batch


class LayerCache(NamedTuple):
    """Keys after the rotary embedding, and values: [batch, kv_heads, slots, head_dim].

    Slot i holds position i, except that a sliding window's cache becomes a ring buffer once it has
    `ring_slots`. In 8 bits, a value is `code * scale`, and a key, after the Hadamard rotation of
    `spread`, is that plus its block's centre.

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
    if key_bias is None or jnp.dtype(dtype) != jnp.int8:
        slots = min(slots, ring_slots(config) or slots)
    shape = (batch, config.kv_heads, round_up(slots, SLOTS_PER_BLOCK), config.head_dim)
    keys, values = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
    if keys.dtype != jnp.int8:
        return LayerCache(keys, values)
    key_scales, value_scales = (jnp.zeros(shape[:3], jnp.bfloat16) for _ in range(2))
    centres = None if key_bias is None else _centres(key_bias, config, shape)
    return LayerCache(keys, values, key_scales, value_scales, centres)


def slots_for(length: int, batch: int = 1, context: int | None = None) -> int:
    """Rounds up to one of two sizes per doubling, since each size is compiled separately."""
    unit = max(SLOTS_PER_BLOCK, _FEWEST_SLOTS >> (batch - 1).bit_length())
    slots = round_up(length, max(unit, (1 << (length - 1).bit_length()) // 4))
    return slots if context is None else min(slots, round_up(context, SLOTS_PER_BLOCK))


def ring_slots(config: Attention) -> int | None:
    """The most slots that a sliding window needs, however long the sequence."""
    return config.window and round_up(config.window, SLOTS_PER_BLOCK) + RING_MARGIN


def is_ring(cache: LayerCache, config: Attention) -> bool:
    """Whether new tokens overwrite the oldest. Centres are tied to positions, so they never do."""
    return cache.slots == ring_slots(config) and cache.centres is None


def can_rewind(config: Attention, written: int, kept: int) -> bool:
    """Whether a cache of `written` tokens can go back to `kept`. A ring may have lost keys."""
    return written <= max(ring_slots(config) or written, kept + RING_MARGIN)


def spread(heads: Array) -> Array:
    """Applies a Hadamard rotation, which evens out outliers and preserves dot products."""
    return rotate(heads, spread_block(heads.shape[-1]), -1)


def spread_block(head_dim: int) -> int:
    """The largest power of two that divides a head."""
    return head_dim & -head_dim


def write(cache: LayerCache, keys: Array, values: Array, slots: Array) -> LayerCache:
    """Stores [batch, kv_heads, time, head_dim] in slots [batch, time], or nowhere if outside."""
    rows, heads = (index[..., None] for index in jnp.ogrid[: len(keys), : keys.shape[1]])
    new = {"keys": keys, "values": values}
    if cache.is_quantized:
        keys = spread(keys)
        if cache.centres is not None:
            keys -= cache.centres[rows, heads, slots[:, None] // SLOTS_PER_BLOCK]
        new["keys"], new["key_scales"] = _to_codes(keys)
        new["values"], new["value_scales"] = _to_codes(values.astype(jnp.float32))

    def put(old: Array, part: Array) -> Array:
        return old.at[rows, heads, slots[:, None]].set(part.astype(old.dtype), mode="drop")

    return cache._replace(**{name: put(getattr(cache, name), part) for name, part in new.items()})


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
    # A rotating pair's mean over a block is its value at the middle, shrunk by a sinc factor.
    turns = np.tile(config.rope.frequencies(dim), 2) / (2 * np.pi)
    mean = bias.reshape(heads, dim).astype(jnp.float32) * np.sinc(turns * SLOTS_PER_BLOCK)
    middles = (jnp.arange(blocks)[None] + 0.5) * SLOTS_PER_BLOCK
    rotated = config.rope(jnp.broadcast_to(mean, (1, blocks, heads, dim)), middles)
    return jnp.broadcast_to(spread(rotated).swapaxes(1, 2), (batch, heads, blocks, dim))
