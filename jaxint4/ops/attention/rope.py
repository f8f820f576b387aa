"""Rotary position embedding, in the half-split form that Hugging Face checkpoints use."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class Rope:
    """How fast each pair of a head's channels rotates. The kernels pair channels half a head apart.

    Attributes:
        theta: The base of the geometric series of frequencies.
        factor: What frequencies are divided by, to stretch the context: for all, or for each.
        band: Llama 3's two wavelengths, in tokens. Shorter ones than the first are kept, longer
            ones than the second are stretched, and the rest are blended. None stretches them all.
        width: Only this many channels rotate, the first of each head. None is all.
        is_interleaved: The model pairs neighbouring channels.
        gain: What the rotating channels of both queries and keys are multiplied by.
        long: LongRoPE: a length, and the factors for a sequence that is longer.
    """

    theta: float
    factor: float | tuple[float, ...] = 1.0
    band: tuple[float, float] | None = None
    width: int | None = None
    is_interleaved: bool = False
    gain: float = 1.0
    long: tuple[int, tuple[float, ...]] | None = None

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Returns float32[head_dim / 2], in radians per token."""
        width = self.width or head_dim
        plain = self.theta ** -(np.arange(0, width, 2) / width)
        kept = np.zeros_like(plain)
        if self.band:
            fast, slow = 2 * np.pi / np.array(self.band)
            kept = np.clip((plain - slow) / (fast - slow), 0, 1)
        stretched = plain * (kept + (1 - kept) / np.asarray(self.factor))
        return np.pad(stretched, (0, (head_dim - width) // 2)).astype(np.float32)

    def at_length(self, length: int) -> "Rope":
        is_long = self.long and length > self.long[0]
        return dataclasses.replace(self, factor=self.long[1]) if self.long and is_long else self

    def paired(self, heads: Array, power: int = 0) -> Array:
        """Reorders a model's channels as the kernels pair them, which changes no score.

        Args:
            power: Of the gain. Queries take the gain of both sides, so that keys need none.
        """
        turning, still = jnp.split(heads, [self.width or heads.shape[-1]], -1)
        if power and self.gain != 1:
            turning = (turning.astype(jnp.float32) * self.gain**power).astype(heads.dtype)
        if not (still.size or self.is_interleaved):
            return turning
        low, high = jnp.split(turning, 2, -1)
        if self.is_interleaved:
            low, high = turning[..., ::2], turning[..., 1::2]
        first, second = jnp.split(still, 2, -1)
        return jnp.concatenate([low, first, high, second], -1)

    def __call__(
        self, x: Float[Array, "batch time heads dim"], positions: Int[Array, "batch time"]
    ) -> Float[Array, "batch time heads dim"]:
        angles = positions[..., None, None] * self.frequencies(x.shape[-1])
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        low, high = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


NO_ROPE = Rope(1.0, factor=np.inf)  # every frequency is zero
