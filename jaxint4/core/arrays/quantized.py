"""`QuantizedArray`: a weight as packed codes and scales."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxint4.core.arrays.stand_in import WeightArray, stand_in, tracing
from jaxint4.core.formats import grids, packing
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import PANEL, Layout
from jaxint4.core.formats.rotation import rotate
from jaxint4.core.slow import warn_once

_STATIC = {"static": True}


class Split(NamedTuple):
    """The mesh axes that a matrix's inputs and outputs are sharded over; see `sharding`."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray(WeightArray):
    """A packed weight, or a stack of them. It is a pytree.

    One weight is held as a matrix [inputs, outputs] whose inputs are its `in_axes`, flattened, and
    whose entries are `scale * (code - zero)` or `scale * levels[code]`. `packing` gives the
    shapes of the leaves. Any further leading axes on them are the stack, so `scan` and `vmap` slice
    it without touching the static fields.

    The stored matrix M may lie in another basis. The weight is `diag(smoothing) @ R @ P @ M`, where
    R is the format's rotation and P comes from `order`. A product applies those three to its
    inputs, so the kernels see M alone. `codes`, `unpack` and `decode` describe M.

    Attributes:
        words: The packed codes.
        scales: Floats, or uint8 when double-quantized.
        zeros: The packed zero points of an asymmetric integer grid.
        meta_scales: int32[P, ceil(G/4)] when double-quantized; see `core.formats.scales`.
        format: The grid and grouping.
        weight_shape: The shape of one weight of the stack.
        in_axes: The axes of `weight_shape` that a product contracts, and groups lie along.
        dtype: The type that `dequantize` returns.
        layout: The order of the codes in `words`.
        split: How the leaves are sharded. It affects a product's speed, never its result.
        order: int32[inputs], for a weight whose groups are not runs of inputs, as with GPTQ's
            act-order: stored row r belongs to input `order[r]`. `codes` undoes this.
        smoothing: float32[inputs]: positive factors that move range from inputs to the weight.
    """

    words: Array
    scales: Array
    zeros: Array | None
    meta_scales: Array | None
    format: Format = dataclasses.field(metadata=_STATIC)
    weight_shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    in_axes: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    layout: Layout = dataclasses.field(metadata=_STATIC)
    split: Split = dataclasses.field(default=Split(), metadata=_STATIC)
    order: Array | None = None
    smoothing: Array | None = None

    def __repr__(self) -> str:
        shape = self.shape if hasattr(self.scales, "shape") else self.weight_shape
        return f"QuantizedArray({self.dtype}{list(shape)}, {self.format})"

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(self.scales.shape[:-3])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack_shape + self.weight_shape

    @property
    def inputs(self) -> int:
        return math.prod(self.weight_shape[axis] for axis in self.in_axes)

    @property
    def outputs(self) -> int:
        return math.prod(self.weight_shape) // self.inputs

    @property
    def nbytes(self) -> int:
        """The bytes of all its arrays, including padding."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def bits_per_weight(self) -> float:
        """Bits for codes, scales and zero points, not counting padding."""
        return self.format.bits_per_weight(self.inputs, 8 * self.scales.dtype.itemsize)

    @jax.jit
    def codes(self) -> Array:
        """Returns int32 codes shaped like the weight; signed when symmetric."""
        offset = self.format.midpoint if self.format.symmetric else 0

        def matrix_of(one: QuantizedArray) -> Array:
            codes = packing.from_panels(one.unpack()[0].astype(jnp.int32) - offset)
            return one.to_input_order(codes[:, : self.outputs], 0)

        return self._as_weight(matrix_of)

    @functools.partial(jax.jit, static_argnames="dtype")
    def dequantize(self, dtype: DTypeLike | None = None) -> Array:
        """Returns the dense weight, in its original type unless another is given."""
        dtype = self._float_type(dtype)

        def matrix_of(one: QuantizedArray) -> Array:
            stored = packing.from_panels(one.decode())[:, : self.outputs]
            return narrow(one.original_rows(stored, 0), dtype)

        return self._as_weight(matrix_of)

    @jax.jit
    def take(self, channels: Array) -> Array:
        """Decodes only these output channels, to [*channels.shape, inputs]: an embedding lookup.

        As in `jnp.take`, negative channels count from the end, and those out of range give NaN.
        """
        if not jnp.issubdtype(channels.dtype, jnp.integer):
            raise TypeError(f"take needs integer channels, got {channels.dtype}.")
        if self.stack_shape:
            raise ValueError(f"take needs one matrix, but this is a stack of shape {self.shape}.")
        if channels.size == 0:
            return jnp.zeros((*channels.shape, self.inputs), self.dtype)
        flat = channels.reshape(-1).astype(jnp.int32)
        valid = (flat >= -self.outputs) & (flat < self.outputs)
        width = packing.panel_width(self.layout)
        panels, lanes = jnp.divmod(flat % self.outputs, width)

        def lane_of(leaf: Array, axis: int = 2) -> Array:
            # Broadcast each channel to a whole panel. XLA computes only the column that is kept.
            lane = leaf[panels, *[slice(None)] * (axis - 1), lanes]
            return jnp.broadcast_to(jnp.expand_dims(lane, axis), (len(flat), *leaf.shape[1:]))

        chosen = dataclasses.replace(
            self,
            words=lane_of(self.words, 3 if self.layout == "tiles" else 2),
            scales=lane_of(self.scales),
            zeros=None if self.zeros is None else lane_of(self.zeros),
            meta_scales=None if self.meta_scales is None else self.meta_scales[panels],
            weight_shape=(self.inputs, len(flat) * width),
            in_axes=(0,),
        )
        rows = chosen.decode()[:, :, 0]
        if width > PANEL:  # each half has its own meta-scales
            rows = jnp.where(lanes[:, None] < PANEL, rows[::2], rows[1::2])
        rows = jnp.where(valid[:, None], self.original_rows(rows, 1), jnp.nan)
        return narrow(rows, self.dtype).reshape(*channels.shape, self.inputs)

    @property
    def stored(self) -> "QuantizedArray":
        """The stored matrix M alone, with no rotation, order, smoothing or rounded activations."""
        return dataclasses.replace(self, format=self.format.plain, order=None, smoothing=None)

    def stored_inputs(self, x: Array, axis: int = -1) -> Array:
        """Brings inputs to the stored basis. If that takes arithmetic, the result is float32."""
        return self._rotated_and_permuted(self._smoothed(x, axis, jnp.multiply), axis)

    def stored_rows(self, matrix: Array, axis: int = 0) -> Array:
        """Brings a float weight, whose axis runs over one matrix's inputs, to the stored basis."""
        return self._rotated_and_permuted(self._smoothed(matrix, axis, jnp.divide), axis)

    def original_rows(self, matrix: Array, axis: int = 0) -> Array:
        """The inverse of `stored_rows`."""
        matrix = rotate(self.to_input_order(matrix, axis), self.format.rotation, axis, inverse=True)
        return self._smoothed(matrix, axis, jnp.multiply)

    def _smoothed(self, array: Array, axis: int, apply: Callable[[Array, Array], Array]) -> Array:
        if self.smoothing is None:
            return array
        array = array.astype(jnp.promote_types(array.dtype, jnp.float32))
        others = [other for other in range(array.ndim) if other != axis % array.ndim]
        return apply(array, jnp.expand_dims(self.smoothing, others).astype(array.dtype))

    def _rotated_and_permuted(self, array: Array, axis: int) -> Array:
        array = rotate(array, self.format.rotation, axis)
        return array if self.order is None else _permute(array, self.order, axis)

    def to_input_order(self, array: Array, axis: int) -> Array:
        """Rearranges an axis that runs over one matrix's stored rows, to undo `order`."""
        if self.order is None:
            return array
        rows = jnp.arange(self.inputs, dtype=self.order.dtype)
        return _permute(array, rows.at[self.order].set(rows, unique_indices=True), axis)

    def check_leaves(self) -> None:
        """Refuses a weight whose packed arrays were cast, which would change their meaning."""
        meta = self.meta_scales
        if self.words.dtype.kind != "u" or (meta is not None and meta.dtype != jnp.int32):
            raise TypeError(
                "The packed arrays of a QuantizedArray were cast to another type. When mapping "
                "over a tree, stop at quantized weights with is_leaf, and leave them as they are."
            )

    def check_shapes(self, name: str, stack: tuple[int, ...]) -> None:
        """Refuses packed arrays in "panels" that the format does not imply. Kernels trust them."""
        for part, spec in packing.packed_types(self.inputs, self.outputs, self.format).items():
            leaf = getattr(self, part)
            shape, dtype = getattr(leaf, "shape", None), str(getattr(leaf, "dtype", None))
            if (shape == stack + spec[0] and dtype in spec[1]) if spec else leaf is None:
                continue
            wanted = spec and f"{' or '.join(spec[1])} of shape {stack + spec[0]}"
            raise ValueError(
                f"the {part} of {name} do not suit its shape {self.weight_shape} and "
                f"{self.format}: they must be {wanted}, got {dtype} of shape {shape}."
            )

    def panels(self) -> tuple[Array, Array, Array | None, Array | None]:
        """Returns one matrix's words, scales, zeros and meta-scales, in panels of 64 channels."""
        leaves = self.words, self.scales, self.zeros, self.meta_scales
        if self.layout != "lanes":
            return leaves
        return jax.tree.map(lambda a: packing.unpair_panels(a)[: -(-self.outputs // PANEL)], leaves)

    def unpack(self) -> tuple[Array, Array, Array | None]:
        """Returns one matrix's codes [P, inputs, 64], scales and zero points [P, groups, 64]."""
        self.check_leaves()
        bits, groups = self.format.bits, self.format.group_count(self.inputs)
        words, scales, zeros, meta = self.panels()
        codes = packing.unpack_codes(words, bits, self.layout)[:, : self.inputs]
        zeros = None if zeros is None else packing.unpack_zeros(zeros, bits)[:, :groups]
        return codes, self.format.scale_codec.read(scales, meta)[:, :groups], zeros

    def decode(self) -> Array:
        """Returns one matrix's values as float32[P, inputs, 64]."""
        codes, scales, zeros = self.unpack()
        zeros = None if zeros is None else zeros[:, :, None]
        values = grids.decode(to_groups(codes, self.format), scales[:, :, None], zeros, self.format)
        return from_groups(values, self.inputs)

    def with_unpacked(
        self, codes: Array, scales: Array, zeros: Array | None, meta_scales: Array | None
    ) -> "QuantizedArray":
        """Returns one matrix with these arrays in place of its own. See `from_unpacked`."""
        packed = "words", "scales", "zeros", "meta_scales"
        others = {name: value for name, value in vars(self).items() if name not in packed}
        return from_unpacked(codes, scales, zeros, meta_scales, **others)

    def with_layout(self, layout: Layout) -> "QuantizedArray":
        """Returns the same values, packed for another backend."""
        if layout not in get_args(Layout):
            raise ValueError(f"layout must be one of {get_args(Layout)}, got {layout!r}.")
        return self if layout == self.layout else _repack(self, layout)

    def __jax_array__(self) -> Array:
        """Lets code written for float weights run, on a dense copy and with a warning."""
        if tracing.value:
            return stand_in(self)
        warn_once(
            "code that expects a float array was given a QuantizedArray, so each call makes it "
            "dense. Use jaxint4.fuse, matmul or Int4Dense, or call jaxint4.dequantize yourself."
        )
        return self.dequantize()

    def _as_weight(self, matrix_of: Callable[["QuantizedArray"], Array]) -> Array:
        def one_weight(one: QuantizedArray) -> Array:
            return from_matrix(matrix_of(one), self.weight_shape, self.in_axes)

        return over_stack(one_weight, len(self.stack_shape))(self)


def from_unpacked(
    codes: Array, scales: Array, zeros: Array | None, meta_scales: Array | None, **static: Any
) -> QuantizedArray:
    """Builds one matrix from unpacked codes and zero points and stored scales, all in panels."""
    fmt, layout = static["format"], static["layout"]
    groups = packing.padded_groups(codes.shape[1], fmt, layout)
    rows = -(-groups // packing.GROUPS_PER_ROW)
    packed: Any = (
        packing.pack_codes(codes, fmt.bits, layout),
        packing.pad_axis(scales, 1, groups),
        None if zeros is None else packing.pack_zeros(packing.pad_axis(zeros, 1, groups), fmt.bits),
        None if meta_scales is None else packing.pad_axis(meta_scales, 1, rows),
    )
    if layout == "lanes":
        packed = jax.tree.map(packing.pair_panels, packed)
    return QuantizedArray(*packed, **static)


def is_quantized(value: object) -> TypeGuard[QuantizedArray]:
    """The `is_leaf` that stops a tree traversal at quantized weights."""
    return isinstance(value, QuantizedArray)


def matrix_order(ndim: int, in_axes: tuple[int, ...]) -> tuple[int, ...]:
    """A weight's axes, inputs first."""
    return in_axes + tuple(axis for axis in range(ndim) if axis not in in_axes)


def to_matrix(weight: Array, in_axes: tuple[int, ...]) -> Array:
    """One weight as [inputs, outputs]."""
    inputs = math.prod(weight.shape[axis] for axis in in_axes)
    return weight.transpose(matrix_order(weight.ndim, in_axes)).reshape(inputs, -1)


def from_matrix(matrix: Array, shape: tuple[int, ...], in_axes: tuple[int, ...]) -> Array:
    """The inverse of `to_matrix`."""
    order = matrix_order(len(shape), in_axes)
    return matrix.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def to_groups(panels: Array, fmt: Format) -> Array:
    """[P, inputs, 64] -> [P, groups, group length, 64]; zeros fill a short last group."""
    length = fmt.group_length(panels.shape[1])
    return packing.pad_axis(panels, 1, length).reshape(len(panels), -1, length, PANEL)


def from_groups(groups: Array, inputs: int) -> Array:
    return groups.reshape(len(groups), -1, PANEL)[:, :inputs]


def over_stack(fn: Callable[..., Any], ndim: int) -> Callable[..., Any]:
    """Maps `fn` over the first `ndim` axes of its arguments."""
    return over_stack(jax.vmap(fn), ndim - 1) if ndim else fn


def _permute(array: Array, order: Array, axis: int) -> Array:
    index = (*[slice(None)] * (axis % array.ndim), order)
    return array.at[index].get(mode="promise_in_bounds", unique_indices=True)


def narrow(values: Array, dtype: DTypeLike) -> Array:
    """Casts, and clips: a rounded scale can put the top level past the type's largest number."""
    largest = min(float(jnp.finfo(dtype).max), float(jnp.finfo(values.dtype).max))
    return jnp.clip(values, -largest, largest).astype(dtype)


@functools.partial(jax.jit, static_argnames="layout")
def _repack(weight: QuantizedArray, layout: Layout) -> QuantizedArray:
    groups = weight.format.group_count(weight.inputs)

    def one_matrix(one: QuantizedArray) -> QuantizedArray:
        codes, _, zeros = one.unpack()
        _, scales, _, meta = one.panels()
        meta = None if meta is None else meta[:, : -(-groups // packing.GROUPS_PER_ROW)]
        other = dataclasses.replace(one, layout=layout)
        return other.with_unpacked(codes, scales[:, :groups], zeros, meta)

    return over_stack(one_matrix, len(weight.stack_shape))(weight)
