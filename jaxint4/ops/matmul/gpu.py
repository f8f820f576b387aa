"""The fused GPU kernel, as `matmul` calls it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.ops import gpu_device as device
from jaxint4.ops.choice import Choice
from jaxint4.ops.matmul import groups, trial
from jaxint4.ops.matmul.groups import Grouped
from jaxint4.ops.matmul.product import Product, Weight, quantized_matrices
from pallas_kernels.gpu import tiling
from pallas_kernels.gpu.matmul import matmul, power_of_two_below
from pallas_kernels.gpu.plan import PANEL, TILE, GpuWeight, Plan, Problem

Weights = tuple[Any, ...]
_MOST_GROUP_ROWS = 64  # groups differ in size, so a taller block would hold more padding
_HALVES = (jnp.bfloat16, jnp.float16)
# The settings under which XLA's own float32 product keeps float16's 10 bits of mantissa, or fewer.
_TF32_OR_LESS = (None, "default", "high", "bfloat16", "tensorfloat32")


def choose(x: Array, weights: tuple[Weight, ...], product: Product) -> Choice:
    if not (quantized := quantized_matrices(weights)):
        return Choice("xla", "the weight is dense")
    target = device.current_target()
    if obstacle := _obstacle(x, quantized[0]):
        return Choice("xla", obstacle, fallback=True)
    if tiling.dense_is_faster(describe(x, weights, product), target):
        reason = f"at {x.shape[0]} rows, dequantizing the layer for a dense product is faster"
        return Choice("xla", reason)
    if isinstance(plan := _plan(x, weights, product), str):
        return Choice("xla", plan, fallback=True)
    precision = "TF32's precision" if x.dtype == jnp.float32 else x.dtype.name
    cut = plan.tiling
    return Choice(
        "gpu",
        f"sm_{target.sm}, blocks of {cut.rows} rows and {cut.strips * PANEL} columns, "
        f"contraction split {cut.split * cut.slices} ways, products in {precision}",
    )


def multiply(x: Array, weights: tuple[Weight, ...], product: Product) -> Array:
    if not (quantized := quantized_matrices(weights)):
        raise ValueError("The GPU kernel cannot run: it takes only quantized weights.")
    if isinstance(plan := _obstacle(x, quantized[0]) or _plan(x, weights, product), str):
        raise ValueError(f"The GPU kernel cannot run: {plan}.")
    return run(x, weights, product, plan)


def describe(x: Array, weights: Weights, product: Product) -> Problem:
    rows, group_rows = x.shape[0], None
    if isinstance(weights[0], Grouped):
        edges, limits = (
            weights[0].edges,
            tiling.row_range(product.transposed, device.current_target()),
        )
        group_rows = groups.block_size(rows, edges, limits[0], min(limits[1], _MOST_GROUP_ROWS))
        rows = group_rows * groups.block_count(rows, edges, group_rows)
    weights = quantized_matrices(weights)
    first, wide = weights[0], x.dtype == jnp.float32
    fmt, tiles = first.format, -(-first.inputs // TILE)
    is_half = product.out_dtype in _HALVES and not wide
    return Problem(
        rows=rows,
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
        group_rows=group_rows,
    )


def run(x: Array, weights: Weights, product: Product, plan: Plan) -> Array:
    """Multiplies by this plan, without checking it."""
    if not isinstance(weight := weights[0], Grouped):
        return _run(x, weights, product, plan, None)

    def all_blocks(tiles: Array, blocks: groups.Blocks) -> Array:
        owners = jnp.where(blocks.counts > 0, blocks.owners, -1)
        return _run(tiles.reshape(-1, x.shape[1]), (weight.stack,), product, plan, owners)

    return groups.by_blocks(all_blocks, x, weight.edges, plan.rows)


def _run(x: Array, weights: Weights, product: Product, plan: Plan, owners: Array | None) -> Array:
    tiled = [weight.with_layout("tiles") for weight in weights]
    packed = [GpuWeight(w.words, w.scales, w.zeros, w.meta_scales) for w in tiled]
    if owners is not None:
        packed = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), packed)
    units = None
    if x.dtype == jnp.float32:  # a power of two for each row gives float16 the range too
        units = power_of_two_below(jnp.abs(x).max(1, keepdims=True)) / 2**13
        x = (x / units).astype(jnp.float16)
    results = zip(matmul(x, packed, plan, owners), weights, strict=True)
    result = jnp.concatenate([y[:, : product.columns(w)] for y, w in results], axis=1)
    return (result if units is None else result * units).astype(product.out_dtype)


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
