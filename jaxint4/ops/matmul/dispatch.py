"""Which kernel runs a product.

A kernel is a module with two functions of `(x, weights, product)`: `choose`, which reads only
shapes and types and returns a `Choice`, and `multiply`, which repacks the weights if it must.
`multiply` raises ValueError for operands that the kernel does not support. The weights are one or
more matrices, or one `Grouped` stack.
"""

import dataclasses
import importlib
from types import ModuleType

import jax
import numpy as np
from jax import Array

from jaxint4.core.slow import warn_once
from jaxint4.ops.choice import Choice
from jaxint4.ops.matmul import xla
from jaxint4.ops.matmul.product import Product, Weight, as_one_matrix, in_floats

KERNELS = ("cpu", "gpu", "tpu")
IMPLEMENTATIONS = ("xla", *KERNELS)


def choose(x: Array, weights: tuple[Weight, ...], product: Product, platform: str) -> Choice:
    if platform not in KERNELS:
        return Choice("xla", f"there is no fused kernel for {platform}", fallback=True)
    if product.activations is None:
        return _kernel(platform).choose(x, weights, product)
    if _kernel_rounds(platform, x, weights, product):
        return _with_rounding_note(_kernel(platform).choose(x, weights, product), product, "")
    dtype = _rounded_dtype(x, platform)
    floats = jax.eval_shape(lambda x, ws: in_floats(x, ws, product, dtype)[:2], x, weights)
    choice = _kernel(platform).choose(*floats, product.unrounded())
    return _with_rounding_note(choice, product, f" but multiplied as {dtype}")


def multiply(
    x: Array,
    weights: tuple[Weight, ...],
    product: Product,
    platform: str,
    implementation: str | None,
) -> Array:
    """Runs the named implementation, or else the best one for the platform."""
    if implementation is None:
        choice = choose(x, weights, product, platform)
        if choice.fallback:
            warn_once(choice.reason)
        implementation = choice.implementation
    if product.activations and not _kernel_rounds(implementation, x, weights, product):
        x, weights, product = in_floats(x, weights, product, _rounded_dtype(x, platform))
    if implementation == "xla":
        return xla.multiply(x, weights, product, by_panel=platform == "cpu")
    if implementation != platform:
        raise ValueError(
            f"implementation={implementation!r} cannot run on {platform}. "
            "Leave it out to get the best kernel for the device."
        )
    return _kernel(implementation).multiply(x, weights, product)


def _kernel_rounds(name: str, x: Array, weights: tuple[Weight, ...], product: Product) -> bool:
    return name == "cpu" and _kernel(name).rounds_activations(*as_one_matrix(x, weights), product)


def _with_rounding_note(choice: Choice, product: Product, how: str) -> Choice:
    reason = f"{choice.reason}; x is rounded to {product.activations}{how}"
    return dataclasses.replace(choice, reason=reason)


def _rounded_dtype(x: Array, platform: str) -> np.dtype:
    """The type of rounded activations. float32 is exact, but would slow an accelerator down."""
    return np.dtype("float32") if platform == "cpu" else x.dtype


def _kernel(name: str) -> ModuleType:
    # Imported on first use: LLVM and Pallas each add to start-up, and a process needs only one.
    return importlib.import_module(f"jaxint4.ops.matmul.{name}")
