"""The fused GPU kernel, as `matmul` calls it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.ops import gpu_device as device
from jaxint4.ops.choice import Choice
from jaxint4.ops.matmul import trial
from jaxint4.ops.matmul.product import Product, Weight
from pallas_kernels.gpu import tiling
from pallas_kernels.gpu.matmul import matmul, power_of_two_below
from pallas_kernels.gpu.plan import PANEL, TILE, GpuWeight, Plan, Problem

Weights = tuple[QuantizedArray, ...]
_HALVES = (jnp.bfloat16, jnp.float16)
# The settings under which XLA's own float32 product keeps float16's 10 bits of mantissa, or fewer.
_TF32_OR_LESS = (None, "default", "high", "bfloat16", "tensorfloat32")


def choose(x: Array, weights: tuple[Weight, ...], product: Product) -> Choice:
    if not (quantized := _quantized(weights)):
        return Choice("xla", "the weight is dense")
    target = device.current_target()
    if obstacle := _obstacle(x, quantized[0]):
        return Choice("xla", obstacle, fallback=True)
    if tiling.dense_is_faster(describe(x, quantized, product), target):
        reason = f"at {x.shape[0]} rows, dequantizing the layer for a dense product is faster"
        return Choice("xla", reason)
    if isinstance(plan := _plan(x, quantized, product), str):
        return Choice("xla", plan, fallback=True)
    precision = "TF32's precision" if x.dtype == jnp.float32 else x.dtype.name
    cut = plan.tiling
    return Choice(
        "gpu",
        f"sm_{target.sm}, blocks of {cut.rows} rows and {cut.strips * PANEL} columns, "
        f"contraction split {cut.split * cut.slices} ways, products in {precision}",
    )


def multiply(x: Array, weights: tuple[Weight, ...], product: Product) -> Array:
    if not (quantized := _quantized(weights)):
        raise ValueError("The GPU kernel cannot run: it takes only quantized weights.")
    if isinstance(plan := _obstacle(x, quantized[0]) or _plan(x, quantized, product), str):
        raise ValueError(f"The GPU kernel cannot run: {plan}.")
    return run(x, quantized, product, plan)


def describe(x: Array, weights: Weights, product: Product) -> Problem:
    first, wide = weights[0], x.dtype == jnp.float32
    fmt, tiles = first.format, -(-first.inputs // TILE)
    is_half = product.out_dtype in _HALVES and not wide
    return Problem(
        rows=x.shape[0],
        panels=tuple(-(-weight.outputs // PANEL) for weight in weights),
        tiles=tiles,
        bits=fmt.bits,
        group=fmt.kernel_group(first.inputs) or tiles * TILE,
        levels=fmt.levels,
        has_zeros=fmt.has_zero_points,
        scale_dtype=first.scales.dtype,
        transposed=product.transposed,
        dtype=np.dtype("float16") if wide else x.dtype,
        out_dtype=product.out_dtype if is_half else np.dtype("float32"),
    )


def run(x: Array, weights: Weights, product: Product, plan: Plan) -> Array:
    """Multiplies by this plan, without checking it."""
    tiled = [weight.with_layout("tiles") for weight in weights]
    packed = [GpuWeight(w.words, w.scales, w.zeros, w.meta_scales) for w in tiled]
    units = None
    if x.dtype == jnp.float32:  # a power of two for each row gives float16 the range too
        units = power_of_two_below(jnp.abs(x).max(1, keepdims=True)) / 2**13
        x = (x / units).astype(jnp.float16)
    results = zip(matmul(x, packed, plan), weights, strict=True)
    result = jnp.concatenate([y[:, : product.columns(w)] for y, w in results], axis=1)
    return (result if units is None else result * units).astype(product.out_dtype)


def _quantized(weights: tuple[Weight, ...]) -> Weights:
    return tuple(weight for weight in weights if isinstance(weight, QuantizedArray))


def _obstacle(x: Array, weight: QuantizedArray) -> str | None:
    group, sm = weight.format.kernel_group(weight.inputs), device.current_target().sm
    if sm < 80:
        return f"the GPU kernel needs Ampere or newer, and this is sm_{sm}"
    if group not in (None, 32, 64, 128) and group % TILE:
        return f"the GPU kernel takes groups of 32, 64, 128 or a multiple of 256, not {group}"
    if x.dtype not in (*_HALVES, jnp.float32):
        return f"the GPU kernel takes bfloat16, float16 and float32, not {x.dtype}"
    if x.dtype == jnp.float32 and jax.config.jax_default_matmul_precision not in _TF32_OR_LESS:
        return "jax_default_matmul_precision asks for more of float32 than tensor cores keep"
    peak = max(map(abs, weight.format.levels or [1]))
    if x.dtype != jnp.bfloat16 and not 2**-4 <= peak <= 256:  # the kernel works in float16
        return f"a table whose largest level is {peak:g} needs bfloat16 activations"
    return "x is empty" if x.size == 0 else None


def _plan(x: Array, weights: Weights, product: Product) -> Plan | str:
    """Returns the plan, or why it failed its first-use check."""
    plan = tiling.plan_for(describe(x, weights, product), device.current_target())
    return trial.product_objection(device.local_gpu(), x, weights, product, plan, run) or plan
