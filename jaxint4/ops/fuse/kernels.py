"""Running each use of a weight that `fuse` recognizes: a product, a lookup or dequantizing."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxint4.core.arrays.lora import base_of, is_lora, matrix_axes
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.slow import warn_once
from jaxint4.ops.choice import Choice
from jaxint4.ops.fuse.views import COLUMNS, ROWS, STACK, UnfusedError, View, pick, view_of
from jaxint4.ops.matmul.api import explain, matmul
from jaxint4.ops.matmul.ragged import explain_ragged, ragged_matmul


@dataclasses.dataclass(frozen=True)
class Use:
    """One place where a function reads a quantized or adapted weight.

    Attributes:
        kind: "product", "lookup", or "dense" where the weight is dequantized.
        rows: The rows of x that multiply one matrix, or the rows looked up.
        transposed: Whether the product contracts the axes that the groups do not lie along.
        choice: The kernel that runs, and why.
    """

    kind: str
    rows: int
    transposed: bool
    choice: Choice

    @property
    def fused(self) -> bool:
        return not self.choice.fallback


@dataclasses.dataclass(frozen=True)
class Kernels:
    """Runs uses on the fused kernels, and lists them by weight.

    Attributes:
        quiet: Give no warnings.
        linear: Leave adapters to JAX's own derivative, so that the product can be transposed.
        implementation: As in `matmul`.
    """

    strict: bool = False
    quiet: bool = False
    linear: bool = False
    implementation: str | None = None
    uses: dict[str, list[Use]] = dataclasses.field(default_factory=dict)

    def takes(self, name: str, value: Any) -> bool:
        """Whether a leaf is a weight to follow. The halves from `partition` are not."""
        base = base_of(value)
        if is_lora(value) and any(part is None for part in (base, value.a, value.b)):
            return False
        return base.words is not None if is_quantized(base) else is_lora(value)

    def view(self, name: str, weight: Any) -> View:
        """Views a weight as a stack of matrices, without repacking it."""
        stack, rows, columns = matrix_axes(weight)
        sizes = [math.prod(weight.shape[a] for a in axes) for axes in (stack, rows, columns)]
        base: Any = lax.stop_gradient(weight.base) if is_lora(weight) else weight
        if is_quantized(base):
            inputs = tuple(len(stack) + axis for axis in base.in_axes)
            side = int(sorted(inputs) != list(rows))
            if list(inputs) != sorted(inputs) and is_lora(weight):
                weight = _with_inputs_in_order(weight, inputs, side)
            rows, columns = (rows, inputs) if side else (inputs, columns)
            base = dataclasses.replace(base, weight_shape=tuple(sizes[1:]), in_axes=(side,))
        else:
            base = base.reshape(*weight.shape[: len(stack)], *sizes[1:])
        matrices = dataclasses.replace(weight, base=base) if is_lora(weight) else base
        count = sizes[:1] if sizes[0] > 1 else []
        matrices = jax.tree.map(lambda a: a.reshape(*count, *a.shape[len(stack) :]), matrices)
        return view_of(name, matrices, weight.shape, stack, rows, columns)

    def multiply(
        self, name: str, x: Array, matrix: Any, side: int, dtype: np.dtype, sizes: Array | None
    ) -> Array:
        """Contracts x[rows, size] with that side of one matrix, or by groups with a stack."""
        base, transpose = base_of(matrix), side != ROWS
        against = transpose != (is_quantized(base) and base.in_axes == (1,))
        options: Any = {"implementation": self.implementation, "out_dtype": dtype}
        if sizes is not None:
            choice = explain_ragged(x, base, transpose=transpose)
            self._note(name, Use("product", -(-len(x) // len(sizes)), against, choice))
            return ragged_matmul(x, matrix, sizes, transpose=transpose, **options)
        self._note(name, Use("product", len(x), against, explain(x, base, transpose=transpose)))
        product = functools.partial(matmul, x, transpose=transpose, **options)
        if self.linear and is_lora(matrix):
            down, up = (matrix.b.T, matrix.a.T) if transpose else (matrix.a, matrix.b)
            update = (matrix.scale * (x @ down) @ up).astype(dtype)
            return product(base) + update
        return product(matrix)

    def look_up(self, name: str, matrix: Any, side: int, ids: Array) -> Array:
        """Returns some rows, or columns, of one matrix as [ids, size]."""
        table = matrix if side == ROWS else _transposed(matrix)
        if is_quantized(base := base_of(table)) and base.in_axes != (1,):
            raise UnfusedError("it is indexed along the axis that its groups lie along")
        self._note(name, Use("lookup", len(ids), False, Choice("xla", "decodes only those rows")))
        return table[ids] if isinstance(table, Array) else table.take(ids)

    def dequantize(self, name: str, matrices: Any, dtype: np.dtype, why: str) -> Array:
        if is_lora(matrices) and matrices.key is not None:
            why += ", and there its adapter's dropout is left out"
        self._note(name, Use("dense", 0, False, Choice("xla", why, fallback=True)))
        if not self.quiet:
            warn_once(f"{name} is dequantized at each call, since {why}.")
        return matrices.astype(dtype) if isinstance(matrices, Array) else matrices.dequantize(dtype)

    def _note(self, name: str, use: Use) -> None:
        if self.strict and not use.fused:
            raise ValueError(
                f"{name} has a use with no fused form: {use.choice.reason}. "
                "Leave it out with skip=, or call fuse without strict."
            )
        self.uses.setdefault(name, []).append(use)


def with_adapter(lora: Any) -> View:
    """Views an adapter that is put together on a view of its base, as `nnx.merge` does."""
    view, a, b = lora.base, lora.a, lora.b
    if not (isinstance(view, View) and is_quantized(view.matrices) and _fits(view, a, b)):
        raise UnfusedError("an adapter is put on it after it was moved")
    stack, rows, columns = (index.ravel() for index in view.indices)
    a, b = pick(a, np.argsort(rows), -2), pick(b, np.argsort(columns), -1)
    count = [stack.size] if stack.size > 1 else []
    factors = dataclasses.replace(lora, base=None, a=a, b=b)
    factors = jax.tree.map(lambda x: x.reshape(*count, *x.shape[a.ndim - 2 :]), factors)
    base = view.chosen(stack) if count else view.matrix(stack[0])
    own = np.arange(stack.size, dtype=np.int32).reshape(view.indices[STACK].shape)
    return dataclasses.replace(
        view.with_index(STACK, own),
        matrices=dataclasses.replace(factors, base=base),
        extent=(stack.size, *view.extent[1:]),
    )


def _fits(view: View, a: Array, b: Array) -> bool:
    """Whether a view holds whole matrices, one for each pair of factors and not transposed."""
    sizes = math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1]
    rows, columns = view.axes(ROWS), view.axes(COLUMNS)
    return (
        sizes == (view.indices[STACK].size, *view.extent[1:])
        and view.is_whole(ROWS)
        and view.is_whole(COLUMNS)
        and view.fill is None
        and not (rows and columns and max(columns) < min(rows))
    )


def _transposed(matrix: Any) -> Any:
    if is_lora(matrix):
        return dataclasses.replace(
            matrix, base=_transposed(matrix.base), a=matrix.b.T, b=matrix.a.T
        )
    if not is_quantized(matrix):
        return matrix.T
    shape, axis = matrix.weight_shape[::-1], 1 - matrix.in_axes[0]
    return dataclasses.replace(matrix, weight_shape=shape, in_axes=(axis,))


def _with_inputs_in_order(lora: Any, inputs: tuple[int, ...], side: int) -> Any:
    """A factor follows the weight's axes, and the packed matrix the order of `in_axes`."""
    counted = np.arange(lora.base.inputs).reshape([lora.shape[axis] for axis in sorted(inputs)])
    order = counted.transpose(np.argsort(np.argsort(inputs)).tolist()).ravel()
    if side:
        return dataclasses.replace(lora, b=jnp.take(lora.b, order, -1))
    return dataclasses.replace(lora, a=jnp.take(lora.a, order, -2))
