"""Converting between weights and codes, in any format. All arrays broadcast, and none is packed."""

import jax.numpy as jnp
from jax import Array

from jaxint4.core.formats.format import Format


def encode(weights: Array, scales: Array, zeros: Array | None, fmt: Format) -> Array:
    """Returns the nearest code to each weight."""
    # XLA may multiply by the reciprocal, and the reciprocal of a huge scale is flushed to zero.
    shrink = jnp.where(scales > 2.0**64, 2.0**-32, 1.0)
    return fmt.elements.encode((weights * shrink) / (scales * shrink), zeros)


def decode(codes: Array, scales: Array, zeros: Array | None, fmt: Format) -> Array:
    """Returns the float32 value of each code."""
    return fmt.elements.decode(codes, zeros) * scales.astype(jnp.float32)
