"""The fused CPU kernel: x86-64 code generated with LLVM and called through XLA's FFI."""

import dataclasses
import functools
import hashlib
import itertools
import threading

import jax
import numpy as np
from jax import Array

from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats import packing
from jaxint4.ops.choice import Choice
from jaxint4.ops.cpu import ffi, floats, processor
from jaxint4.ops.cpu.ir import I64, PTR, VOID, Function, Module
from jaxint4.ops.cpu.job import Job
from jaxint4.ops.matmul.cpu import activations, plan, round_inputs
from jaxint4.ops.matmul.cpu.kernel import Kernel
from jaxint4.ops.matmul.cpu.loops import blocked, dense, rounded, streamed, transposed
from jaxint4.ops.matmul.product import Product, Weight

_LOOPS = {
    "streamed": (streamed.compute, "decodes in registers"),
    "across": (transposed.compute, "decodes in registers"),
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
_registering = threading.Lock()


def rounds_activations(x: Array, weights: tuple[Weight, ...], product: Product) -> bool:
    """A transposed weight's scales change with every term of a sum, so it needs floats."""
    return not (product.transposed or _obstacle(x, weights[0]))


def choose(x: Array, weights: tuple[Weight, ...], product: Product) -> Choice:
    weight = weights[0]
    if not isinstance(weight, QuantizedArray) and _suits_xla(x, weight, product):
        return Choice("xla", "XLA's own dense product suits these shapes and types")
    if obstacle := _obstacle(x, weight):
        return Choice("xla", obstacle, fallback=True)
    kernel = plan.pick_kernel(x, weight, product, processor.host())
    products = _ARITHMETIC[kernel.arithmetic]
    return Choice("cpu", f"{kernel.processor}, {_LOOPS[kernel.method][1]}, {products} products")


def multiply(x: Array, weights: tuple[Weight, ...], product: Product) -> Array:
    if obstacle := _obstacle(x, weights[0]):
        raise ValueError(f"The CPU kernel cannot run: {obstacle}.")
    weights = tuple(_in_panels(w) if isinstance(w, QuantizedArray) else w for w in weights)
    kernel = plan.pick_kernel(x, weights[0], product, processor.host())
    sizes, parts = plan.lay_out(x, weights, product, kernel)
    scratch = sizes.blocks * sizes.block_rows * sizes.spans * kernel.span_bytes
    results = (
        jax.ShapeDtypeStruct((sizes.rows, sizes.columns), np.dtype(kernel.out_type)),
        jax.ShapeDtypeStruct((scratch,), np.uint8),
    )
    with _registering:
        target = _target(kernel)
    numbers = np.array([*sizes, *itertools.chain(*parts)], np.int64)
    result, _ = jax.ffi.ffi_call(target, results)(x, *jax.tree.leaves(weights), plan=numbers)
    return result.astype(product.out_dtype)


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
    elif weight.meta_scales is None:
        types.append(weight.scales.dtype)
    return ffi.obstacle(*types)


def _in_panels(weight: QuantizedArray) -> QuantizedArray:
    """Repacks if it must, and checks the leaves, since the machine code trusts their sizes."""
    weight, fmt = weight.with_layout("panels"), weight.format
    panels = -(-weight.outputs // packing.PANEL)
    words = packing.padded_inputs(weight.inputs, "panels") * fmt.bits // 32
    groups = packing.padded_groups(weight.inputs, fmt, "panels")
    quads = -(-groups // packing.GROUPS_PER_ROW)
    scale_type = "uint8" if fmt.double_quant else weight.scales.dtype.name
    expected = {
        "words": ("uint32", (panels, words, packing.PANEL)),
        "scales": (scale_type, (panels, groups, packing.PANEL)),
        "zeros": (f"uint{4 * fmt.bits}", (panels, quads, packing.PANEL))
        if fmt.has_zero_points
        else None,
        "meta_scales": ("int32", (panels, quads)) if fmt.double_quant else None,
    }
    for name, wanted in expected.items():
        leaf = getattr(weight, name)
        if (found := None if leaf is None else (leaf.dtype.name, leaf.shape)) != wanted:
            raise ValueError(f"The {name} of {weight!r} must be {wanted}, got {found}.")
    return weight


@functools.cache
def _target(kernel: Kernel) -> str:
    """Compiles and registers a kernel. Its name is the same in every process, for JAX's cache."""
    module = Module()
    (round_inputs if kernel.method == "rounded" else activations).emit_prepare(module, kernel)
    record, task = Function(module, "compute", VOID, PTR, I64).arguments
    _LOOPS[kernel.method][0](task, Job(record), kernel)
    identity = (
        kernel.processor.name,
        sorted(kernel.processor.features),
        dataclasses.astuple(kernel)[1:],
    )
    name = f"jaxint4_{kernel.method}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    ffi.register(name, module, kernel.processor)
    return name
