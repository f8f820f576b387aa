"""The fused CPU kernel: x86-64 code generated with LLVM and called through XLA's FFI."""

import functools
import itertools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats import packing
from jaxint4.ops.choice import Choice
from jaxint4.ops.cpu import ffi, floats, processor
from jaxint4.ops.cpu.ir import Function
from jaxint4.ops.cpu.job import Job, Part, Sizes
from jaxint4.ops.matmul.cpu import activations, grouped, plan, round_inputs
from jaxint4.ops.matmul.cpu.kernel import Kernel
from jaxint4.ops.matmul.cpu.loops import blocked, dense, rounded, streamed, transposed
from jaxint4.ops.matmul.groups import Grouped
from jaxint4.ops.matmul.product import Product, Weight, as_one_matrix

_LOOPS = {
    "streamed": (streamed.compute, "decodes in registers"),
    "transposed": (transposed.compute, "decodes in registers"),
    "blocked": (blocked.compute, "decodes a block at a time in cache"),
    "rounded": (rounded.compute, "decodes to bytes"),
    "dots": (dense.dots, "reads the dense weight once"),
    "sums": (dense.sums, "reads the dense weight once"),
}
_ARITHMETIC = {
    "floats": "float32",
    "pairs": "bfloat16",
    "digits": "integer",
    "bytes": "8-bit integer",
}


def rounds_activations(x: Array, weights: tuple[Weight, ...], product: Product) -> bool:
    """A transposed weight's scales change with every term of a sum, so it needs floats."""
    return not (product.transposed or _obstacle(x, weights[0]))


def choose(x: Array, weights: tuple[Weight, ...], product: Product) -> Choice:
    is_grouped, (x, (weight, *_)) = isinstance(weights[0], Grouped), as_one_matrix(x, weights)
    if not (is_grouped or isinstance(weight, QuantizedArray)) and _suits_xla(x, weight, product):
        return Choice("xla", "XLA's own dense product suits these shapes and types")
    if obstacle := _obstacle(x, weight):
        return Choice("xla", obstacle, fallback=True)
    kernel = plan.pick_kernel(x, weight, product, processor.host())
    products = _ARITHMETIC[kernel.arithmetic]
    return Choice("cpu", f"{kernel.processor}, {_LOOPS[kernel.method][1]}, {products} products")


def multiply(x: Array, weights: tuple[Any, ...], product: Product) -> Array:
    typical, (first, *_) = as_one_matrix(x, weights)
    if obstacle := _obstacle(x, first):
        raise ValueError(f"The CPU kernel cannot run: {obstacle}.")
    kernel = plan.pick_kernel(typical, first, product, processor.host())
    if not isinstance(weights[0], Grouped):
        weights = tuple(_in_panels(weight, ()) for weight in weights)
        layout = plan.lay_out(x, weights, product, kernel)
        return _launch(_emit, kernel, *layout, x, *jax.tree.leaves(weights)).astype(
            product.out_dtype
        )
    edges = weights[0].edges
    weight = Grouped(_in_panels(weights[0].stack, (len(edges) - 1,)), edges)
    sizes, parts, blocks = grouped.lay_out(x, weight, product, kernel)
    result = _launch(_emit_grouped, kernel, sizes, parts, x, *grouped.operands(weight, blocks))
    return blocks.only_grouped(result).astype(product.out_dtype)


def _launch(emit: Any, kernel: Kernel, sizes: Sizes, parts: list[Part], *operands: Array) -> Array:
    scratch = sizes.blocks * sizes.block_rows * sizes.spans * kernel.span_bytes
    results = (
        jax.ShapeDtypeStruct((sizes.rows, sizes.columns), np.dtype(kernel.out_type)),
        jax.ShapeDtypeStruct((scratch,), np.uint8),
    )
    target = ffi.target(f"jaxint4_{kernel.method}", emit, kernel.processor, kernel)
    numbers = np.array([*sizes, *itertools.chain(*parts)], np.int64)
    return jax.ffi.ffi_call(target, results)(*operands, plan=numbers)[0]


def _suits_xla(x: Array, weight: Array, product: Product) -> bool:
    """XLA's dense product is slow at few rows, and wherever it must widen the weight first."""
    if weight.size == 0 or not {x.dtype.name, weight.dtype.name} <= floats.STORAGE.keys():
        return True
    kernel = plan.pick_kernel(x, weight, product, processor.host())
    is_native = weight.dtype == np.float32 or kernel.arithmetic == "pairs"
    return kernel.method == "blocked" and (is_native or product.columns(weight) < packing.PANEL)


def _obstacle(x: Array, weight: Weight) -> str | None:
    types = [x.dtype]
    if not isinstance(weight, QuantizedArray):
        if weight.size == 0:
            return "the weight is empty"
        types.append(weight.dtype)
    elif not weight.format.scale_codec.meta_bits:
        types.append(weight.scales.dtype)
    return ffi.obstacle(*types)


def _in_panels(weight: Weight, stack: tuple[int, ...]) -> Weight:
    """Repacks if it must, and checks the arrays, since the machine code trusts their sizes."""
    if isinstance(weight, QuantizedArray):
        weight = weight.with_layout("panels")
        weight.check_shapes("the weight", stack)
    return weight


def _emit(prepare: Function, compute: Function, _: processor.Processor, kernel: Kernel) -> None:
    (round_inputs if kernel.method == "rounded" else activations).emit_prepare(prepare, kernel)
    record, task = compute.arguments
    _LOOPS[kernel.method][0](task, Job(record), kernel)


def _emit_grouped(
    prepare: Function, compute: Function, host: processor.Processor, kernel: Kernel
) -> None:
    grouped.emit(prepare, compute, kernel, functools.partial(_emit, _=host, kernel=kernel))
