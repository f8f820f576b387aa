"""A stack of matrices that each multiply their own run of rows, as experts do."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grouped:
    """The weight of a grouped product. Rows outside every group give zeros.

    Attributes:
        stack: [groups, in, out], quantized or dense.
        edges: int32[groups + 1], ascending and within the rows. Matrix g multiplies the rows from
            `edges[g]` up to `edges[g + 1]`.
    """

    stack: Any
    edges: Array

    def matrix(self, index: Array) -> Any:
        return jax.tree.map(lambda leaf: leaf[index], self.stack)

    def outline(self) -> Any:
        """One matrix, with shapes in place of its arrays."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.stack)


class Blocks(NamedTuple):
    """The groups, cut into blocks of at most `size` rows. Unused blocks come last, with no rows.

    Attributes:
        owners, firsts, counts: Each block's group, its first row and its count of rows.
        slots: Each row's place when the blocks are laid end to end, or -1 outside every group.
    """

    size: int
    owners: Array
    firsts: Array
    counts: Array
    slots: Array

    def spread(self, x: Array) -> Array:
        """[rows, width] -> [blocks, size, width], with zeros as padding."""
        offsets = jnp.arange(self.size)[None]
        is_used = offsets < self.counts[:, None]
        rows = jnp.where(is_used, self.firsts[:, None] + offsets, 0)
        return jnp.where(is_used[..., None], x.at[rows].get(mode="promise_in_bounds"), 0)

    def gather(self, y: Array) -> Array:
        """The inverse of `spread`."""
        flat = y.reshape(-1, y.shape[-1])
        return self.only_grouped(flat.at[self.slots.clip(0)].get(mode="promise_in_bounds"))

    def only_grouped(self, y: Array) -> Array:
        return jnp.where(self.slots[:, None] >= 0, y, 0)


def edges_of(sizes: Array, rows: int) -> Array:
    """Kernels trust the edges, so any sizes must give edges that are in order and in range."""
    wide = sizes.astype(jnp.int32) if sizes.dtype.itemsize < 4 else sizes
    sizes = wide.clip(0, rows).astype(jnp.int32)
    return jnp.cumulative_sum(sizes, include_initial=True, dtype=jnp.int32).clip(0, rows)


def group_of_rows(edges: Array, rows: int) -> Array:
    """Rows outside every group get the nearest one."""
    return _count_up_to(edges[1:-1], jnp.arange(rows))


def mean_rows(rows: int, edges: Array) -> int:
    return -(-rows // (edges.shape[0] - 1))


def block_size(rows: int, edges: Array, least: int = 1, most: int = 256) -> int:
    """A power of two that holds a group of the mean size."""
    return max(least, min(most, 1 << (mean_rows(rows, edges) - 1).bit_length()))


def block_count(rows: int, edges: Array, size: int) -> int:
    """The most blocks that any groups can need."""
    return min(rows, (rows + (edges.shape[0] - 1) * (size - 1)) // size)


def cut(edges: Array, rows: int, size: int) -> Blocks:
    per_group = (jnp.diff(edges) + size - 1) // size
    ends = jnp.cumsum(per_group)
    starts, index = ends - per_group, jnp.arange(block_count(rows, edges, size))
    owners = _count_up_to(ends[:-1], index)
    firsts = edges[owners] + (index - starts[owners]) * size
    counts = (edges[owners + 1] - firsts).clip(0, size)

    row, group = jnp.arange(rows), group_of_rows(edges, rows)
    is_inside = (row >= edges[0]) & (row < edges[-1])
    slots = jnp.where(is_inside, starts[group] * size + row - edges[group], -1)
    return Blocks(size, *(a.astype(jnp.int32) for a in (owners, firsts, counts, slots)))


def by_blocks(multiply: Callable[[Array, Blocks], Array], x: Array, edges: Array, size: int) -> Any:
    """Runs `multiply` on x laid out as [blocks, size, width], and returns the result by rows."""
    blocks = cut(edges, len(x), size)
    return blocks.gather(multiply(blocks.spread(x), blocks))


def in_turn(multiply: Callable[[Array, Any], Array], x: Array, weight: Grouped) -> Array:
    """Calls `multiply(rows, matrix)` for each block that is in use, on a copy of its matrix."""

    # Without the checkpoint, a gradient would keep every copy.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_block(tile: Array, owner: Array, count: Array) -> Array:
        run = jax.jit(lambda: multiply(tile, weight.matrix(owner)))
        blank = run.eval_shape()
        return lax.cond(count > 0, run, lambda: jnp.zeros(blank.shape, blank.dtype))

    def all_blocks(tiles: Array, blocks: Blocks) -> Array:
        return lax.map(lambda parts: one_block(*parts), (tiles, blocks.owners, blocks.counts))

    return by_blocks(all_blocks, x, weight.edges, block_size(len(x), weight.edges))


def _count_up_to(ascending: Array, values: Array) -> Array:
    return (ascending[None] <= values[:, None]).sum(1, dtype=jnp.int32)
