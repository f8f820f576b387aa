"""Rotary position embedding, in the half-split form that Hugging Face checkpoints use."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class Rope:
    """How fast each pair of a head's channels rotates.

    Attributes:
        theta: The base of the geometric series of frequencies.
        factor: What frequencies are divided by, to stretch the context.
        band: Llama 3's two wavelengths, in tokens. Shorter ones than the first are kept, longer
            ones than the second are stretched, and the rest are blended. None stretches them all.
    """

    theta: float
    factor: float = 1.0
    band: tuple[float, float] | None = None

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Returns float32[head_dim / 2], in radians per token."""
        plain = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        kept = np.zeros_like(plain)
        if self.band:
            fast, slow = 2 * np.pi / np.array(self.band)
            kept = np.clip((plain - slow) / (fast - slow), 0, 1)
        return (plain * (kept + (1 - kept) / self.factor)).astype(np.float32)

    def __call__(
        self, x: Float[Array, "batch time heads dim"], positions: Int[Array, "batch time"]
    ) -> Float[Array, "batch time heads dim"]:
        angles = positions[..., None, None] * self.frequencies(x.shape[-1])
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        low, high = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


NO_ROPE = Rope(1.0, factor=np.inf)  # every frequency is zero
