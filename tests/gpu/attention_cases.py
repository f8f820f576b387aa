"""The decoding steps that are interpreted, compiled to machine code and, given a GPU, run."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint4.ops.attention import gpu
from jaxint4.ops.attention.cache import LayerCache
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.rope import Rope


class Case(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    slots: int
    positions: tuple[int, ...]
    window: int | None = None
    dtype: str = "bfloat16"

    def operands(self):
        rng, batch = np.random.default_rng(0), len(self.positions)
        token = (batch, 1, self.kv_heads, self.dim)
        cache = (batch, self.kv_heads, self.slots, self.dim)
        shapes = (batch, 1, self.heads, self.dim), token, token, cache, cache
        q, k, v, *held = (rng.normal(size=s).astype(jnp.dtype(self.dtype)) for s in shapes)
        return q, k, v, np.int32(self.positions)[:, None], *held

    def attend(self, *operands):
        config = Attention(self.heads, self.kv_heads, self.dim, 0.2, Rope(1e4), self.window)
        mixed, cache = gpu.attend_cached(*operands[:4], LayerCache(*operands[4:]), config)
        return mixed, cache.keys, cache.values

    def check(self):
        operands = self.operands()
        results = jax.jit(self.attend)(*operands)
        q, k, v, _, keys, values = map(np.float64, operands)
        mixed = np.zeros((len(q), self.heads, self.dim))
        for row, position in enumerate(self.positions):
            keys[row, :, position % self.slots] = self.rotate(k[row, 0], position)
            values[row, :, position % self.slots] = v[row, 0]
            seen = np.arange(position + 1)[-(self.window or self.slots) :] % self.slots
            for head, query in enumerate(self.rotate(q[row, 0], position)):
                at = row, head * self.kv_heads // self.heads, seen
                weights = np.exp(0.2 * keys[at] @ query)
                mixed[row, head] = weights @ values[at] / weights.sum()
        for result, expected in zip(results, (mixed, keys, values), strict=True):
            np.testing.assert_allclose(
                np.float64(result).reshape(expected.shape), expected, atol=0.04
            )

    def rotate(self, x, position):
        low, high = np.split(x, 2, axis=-1)
        turned = (low + 1j * high) * np.exp(
            1j * position * 1e4 ** -np.linspace(0, 1, self.dim // 2, False)
        )
        return np.hstack([turned.real, turned.imag])


CASES = [
    Case(6, 2, 64, 512, (0, 450)),
    Case(4, 1, 128, 256, (255, 64), window=100, dtype="float16"),
    Case(12, 1, 64, 128, (63,), window=1),
    Case(4, 1, 64, 640, (1300, 640, 20), window=100),  # a ring buffer
    Case(32, 8, 128, 4096, (3000,)),
    Case(4, 1, 256, 1024, (1023, 5, 600), window=512),
    Case(64, 8, 128, 512, tuple(range(0, 512, 25))),
]
