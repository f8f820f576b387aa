"""A frozen weight with a low-rank update, as one value."""

import dataclasses
import functools
import math
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized
from jaxint4.core.arrays.stand_in import WeightArray, stand_in, tracing
from jaxint4.core.slow import warn_once

_STATIC = {"static": True}
BFLOAT16 = np.dtype(jnp.bfloat16)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LoraArray(WeightArray):
    """The weight `base + scale * (a @ b)`, of which only `a` and `b` train. It is a pytree.

    The factors follow the weight's own axes, so in a table [vocab, hidden], `a` is [vocab, rank].
    `matrix_axes` says how a weight with more axes is a matrix. In an NNX model, each field holds a
    variable, and the factors are `nnx.LoRAParam`.

    Attributes:
        base: Quantized or dense. No gradient reaches it.
        a: [*stack, rows, rank].
        b: [*stack, rank, columns].
        scale: alpha / rank, or alpha / sqrt(rank) when rank-stabilized.
        dropout: The fraction of the adapter's inputs that training drops.
        compute_dtype: What the factors are rounded to for a product. Sums are float32.
        key: Draws the dropout mask; see `with_dropout`. Without one, nothing is dropped.
    """

    base: Array | QuantizedArray
    a: Array
    b: Array
    scale: float = dataclasses.field(default=1.0, metadata=_STATIC)
    dropout: float = dataclasses.field(default=0.0, metadata=_STATIC)
    compute_dtype: np.dtype = dataclasses.field(default=BFLOAT16, metadata=_STATIC)
    key: Array | None = None

    def __repr__(self) -> str:
        base = self.base
        if isinstance(base, jax.Array):
            base = jax.typeof(base).str_short()  # type: ignore[assignment]
        rank = self.rank if hasattr(self.a, "shape") else None
        return f"LoraArray({base}, rank={rank}, scale={self.scale:g})"

    @property
    def rank(self) -> int:
        return self.a.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def nbytes(self) -> int:
        return self.base.nbytes + self.a.nbytes + self.b.nbytes

    def update(self) -> Array:
        """Returns what the adapter adds to the base, as float32."""
        lora = self.get_value()
        a, b = (
            factor.astype(self.compute_dtype).astype(jnp.float32) for factor in (lora.a, lora.b)
        )
        update = self.scale * jnp.matmul(a, b, precision="highest")
        order = [axis for axes in matrix_axes(lora) for axis in axes]
        update = update.reshape([self.shape[axis] for axis in order])
        return update.transpose(np.argsort(order).tolist())

    @functools.partial(jax.jit, static_argnames="dtype")
    def dequantize(self, dtype: DTypeLike | None = None) -> Array:
        """Returns the dense sum, rounded once, to the base's type unless another is given."""
        dtype = self._float_type(dtype)
        base = lax.stop_gradient(self.get_value().base)
        wide = base.dequantize(jnp.float32) if is_quantized(base) else jnp.float32(base)
        return (wide + self.update()).astype(dtype)

    def take(self, rows: Array) -> Array:
        """Returns only these rows of a table: an embedding lookup."""
        base = lax.stop_gradient(self.base)
        found = base.take(rows) if is_quantized(base) else base[rows]  # type: ignore[index]
        a, b = self.a[rows].astype(self.compute_dtype), self.b.astype(self.compute_dtype)
        return found + self.scale * jnp.matmul(a, b, preferred_element_type=jnp.float32)

    def get_value(self) -> "LoraArray":
        """How an NNX layer reads its kernel: the same weight, with its variables unwrapped."""

        def boxed(node: Any) -> bool:
            return node is not self and hasattr(node, "get_raw_value")

        return jax.tree.map(lambda n: n.get_raw_value() if boxed(n) else n, self, is_leaf=boxed)

    get_raw_value = get_value

    def __jax_array__(self) -> Array:
        """Lets code written for float weights run, on a dense copy and with a warning."""
        if tracing.value:
            return stand_in(self.get_value())
        if self.key is not None:
            raise TypeError("An adapter's dropout needs jaxint4.fuse, matmul or Int4Dense.")
        warn_once(
            "code that expects a float array was given a LoraArray, so each call makes it dense. "
            "Use jaxint4.fuse, matmul or Int4Dense."
        )
        return self.dequantize(jnp.promote_types(self.dtype, jnp.float32))


def is_lora(value: object) -> TypeGuard[LoraArray]:
    """The `is_leaf` that stops a tree traversal at adapted weights."""
    return isinstance(value, LoraArray)


def base_of(weight: Any) -> Any:
    """Returns an adapted weight's base, and anything else as it is."""
    return weight.base if is_lora(weight) else weight


def matrix_axes(weight: Any) -> tuple[tuple[int, ...], ...]:
    """The axes of a quantized or adapted weight that are its stack, its rows and its columns.

    The rows are the inputs, unless those are the weight's last axes, as in a table.
    """
    base, axes = base_of(weight), tuple(range(weight.ndim))
    if is_quantized(base):
        return split_axes(weight.ndim, len(base.stack_shape), base.in_axes)
    stack, shape = weight.a.ndim - 2, weight.shape
    edge = next(e for e in axes[stack + 1 :] if math.prod(shape[stack:e]) == weight.a.shape[-2])
    return axes[:stack], axes[stack:edge], axes[edge:]


def split_axes(ndim: int, stack: int, in_axes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """As `matrix_axes`, given the stack's rank and the contracted axes of one weight in it."""
    inputs = tuple(sorted(stack + axis for axis in in_axes))
    outputs = tuple(axis for axis in range(stack, ndim) if axis not in inputs)
    is_table = outputs and outputs[-1] < inputs[0]
    return tuple(range(stack)), *((outputs, inputs) if is_table else (inputs, outputs))
