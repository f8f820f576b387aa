"""Offsets: how each group shifts its element grid. `bits` is what that costs per group."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxint4.core.formats.elements import Elements


@dataclasses.dataclass(frozen=True)
class NoOffset:
    """The grid is only scaled."""

    elements: Elements
    bits = 0

    def covering_scales(self, low: Array, high: Array) -> Array:
        """Returns the smallest scales whose grids span [low, high], where low <= 0 <= high."""
        return self.elements.covering_scales(low, high)

    def zero_points(self, low: Array, scales: Array) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class ZeroPoints:
    """Each group stores the integer code that stands for zero."""

    bits: int

    def covering_scales(self, low: Array, high: Array) -> Array:
        return (high / 2 - low / 2) / ((2**self.bits - 1) / 2)  # high - low can overflow

    def zero_points(self, low: Array, scales: Array) -> Array:
        """Returns the zero points that make code 0 stand for `low`."""
        return jnp.clip(jnp.round(-low / scales), 0, 2**self.bits - 1).astype(jnp.uint8)
