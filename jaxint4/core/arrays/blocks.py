"""Processing a float weight a few panels at a time, so that the temporaries stay in cache."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.core.arrays.quantized import from_matrix, over_stack, to_matrix
from jaxint4.core.formats import packing

_WEIGHTS_AT_ONCE = 2**20


@dataclasses.dataclass(frozen=True)
class Blocks:
    """How a stack of weights is cut into blocks of output channels.

    Attributes:
        shape: The shape of one weight of the stack.
        width: A block's channels are a multiple of this.
    """

    stack: tuple[int, ...]
    shape: tuple[int, ...]
    in_axes: tuple[int, ...]
    width: int

    @property
    def inputs(self) -> int:
        return math.prod(self.shape[axis] for axis in self.in_axes)

    @property
    def count(self) -> int:
        return math.prod(self.stack) * self._per_matrix

    def matrices(self, weight: Array) -> Array:
        """Returns the padded [count, rows, columns] that `read` and `by_group` take."""
        if not self._is_table:
            weight = over_stack(lambda one: to_matrix(one, self.in_axes), len(self.stack))(weight)
        return packing.pad_axis(weight.reshape(-1, *weight.shape[-2:]), self._axis, self.width)

    def weight(self, matrices: Array) -> Array:
        """The inverse of `matrices`."""
        found = lax.slice_in_dim(matrices, 0, self._outputs, axis=self._axis)
        if not self._is_table:
            found = over_stack(lambda one: from_matrix(one, self.shape, self.in_axes), 1)(found)
        return found.reshape(self.stack + self.shape)

    def read(self, matrices: Array, index: Array) -> Array:
        """Returns a block as [panels, inputs, 64]."""
        matrix, place = jnp.divmod(index, self._per_matrix)
        block = lax.dynamic_index_in_dim(matrices, matrix)
        start = place * self._channels
        block = lax.dynamic_slice_in_dim(block, start, self._channels, self._axis)[0]
        if not self._is_table:
            return packing.to_panels(block)
        # A transposition on its own runs four times as fast as one fused with its neighbours.
        return lax.optimization_barrier(packing.to_panels(lax.optimization_barrier(block).T))

    def by_group(
        self, fn: Callable[[Array, Any], Array], matrices: Array, length: int, found: Any
    ) -> Array:
        """Applies `fn(weights, found)` in the matrices' own order, so that nothing is transposed.

        Args:
            found: Arrays [blocks, panels, groups, 1, 64], for groups of `length` inputs.
        """
        axis = 3 - self._axis

        def per_group(values: Array) -> Array:
            panels = values.reshape(len(matrices), -1, values.shape[2], packing.PANEL)
            values = jax.vmap(packing.from_panels)(panels)
            return jnp.expand_dims(values.mT if self._is_table else values, axis + 1)

        padded = packing.pad_axis(matrices, axis, length)
        groups = padded.reshape(*padded.shape[:axis], -1, length, *padded.shape[axis + 1 :])
        result = fn(groups, lax.optimization_barrier(jax.tree.map(per_group, found)))
        return lax.slice_in_dim(result.reshape(padded.shape), 0, self.inputs, axis=axis)

    @property
    def _is_table(self) -> bool:
        """A table [outputs, inputs] is transposed a block at a time, and not copied whole."""
        return len(self.shape) == 2 and self.in_axes == (1,)

    @property
    def _axis(self) -> int:
        return 1 if self._is_table else 2

    @property
    def _outputs(self) -> int:
        return math.prod(self.shape) // self.inputs

    @property
    def _channels(self) -> int:
        panels = -(-self._outputs // self.width)
        most = _WEIGHTS_AT_ONCE // self.inputs // self.width
        return self.width * max(n for n in range(1, max(most, 1) + 1) if panels % n == 0)

    @property
    def _per_matrix(self) -> int:
        return -(-self._outputs // self._channels)
