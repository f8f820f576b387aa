"""The fused TPU kernel, as `matmul` calls it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import tpu as pltpu

from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.ops.choice import Choice
from jaxint4.ops.matmul import groups, trial
from jaxint4.ops.matmul.groups import Grouped
from jaxint4.ops.matmul.product import Product, Weight, quantized_matrices
from pallas_kernels.tpu.matmul import matmul
from pallas_kernels.tpu.plan import LANES, SLAB, Chip, Plan, Problem, TpuWeight, plan_for

# The settings under which XLA's own product on a TPU rounds its operands to bfloat16.
_ONE_PASS = (None, "default", "bfloat16", "BF16_BF16_F32")
_FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)


def choose(x: Array, weights: tuple[Weight, ...], product: Product) -> Choice:
    if not quantized_matrices(weights):
        return Choice("xla", "the weight is dense")
    plans = [_plan(x, weight, product) for weight in weights]
    for plan in plans:
        if isinstance(plan, str):
            return Choice("xla", plan, fallback=True)
    assert isinstance(plan, Plan)
    return Choice(
        "tpu",
        f"v{plan.chip.generation}, blocks of {plan.rows} rows, {plan.slabs * SLAB} inputs and "
        f"{plan.columns} outputs, {'sums' if plan.scales_sums else 'weights'} scaled, "
        f"products in {plan.problem.dtype}",
    )


def multiply(x: Array, weights: tuple[Weight, ...], product: Product) -> Array:
    def one(weight: Any) -> Array:
        if isinstance(plan := _plan(x, weight, product), str):
            raise ValueError(f"The TPU kernel cannot run: {plan}.")
        return run(x, weight, product, plan)

    return jnp.concatenate([one(weight) for weight in weights], axis=1)


def local_tpu() -> Any:
    """Returns the default TPU, or None on a machine without one."""
    devices = [jax.config.jax_default_device, *jax.local_devices()]
    return next((d for d in devices if getattr(d, "platform", None) == "tpu"), None)


def current_chip() -> Chip:
    """The abstract mesh's kind of TPU, or else the default device's, or else a v5e."""
    known = pltpu.is_tpu_device()
    return chip_of(pltpu.get_tpu_info().chip_version if known else "v5e")


def chip_of(version: Any) -> Chip:
    """Takes a name such as "v6e"."""
    info = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(version), 1)
    return Chip(info.generation, info.vmem_capacity_bytes, info.mxu_column_size)


def describe(x: Array, weight: QuantizedArray, product: Product) -> Problem:
    fmt, slabs = weight.format, -(-weight.inputs // SLAB)
    rounds = x.dtype == jnp.bfloat16 or jax.config.jax_default_matmul_precision in _ONE_PASS
    return Problem(
        rows=x.shape[0],
        panels=-(-weight.outputs // LANES),
        slabs=slabs,
        bits=fmt.bits,
        group=fmt.kernel_group(weight.inputs) or slabs * SLAB,
        levels=fmt.levels,
        has_zeros=fmt.has_zero_points,
        scale_dtype=weight.scales.dtype,
        transposed=product.transposed,
        dtype=np.dtype(jnp.bfloat16 if rounds else jnp.float32),
        out_dtype=product.out_dtype if product.out_dtype == jnp.bfloat16 else np.dtype("float32"),
    )


def run(x: Array, weight: Any, product: Product, plan: Plan, interpret: Any = False) -> Array:
    """Multiplies by this plan, without checking it. A grouped product's plan is for one block."""
    if not isinstance(weight, Grouped):
        return _run(x, weight, product, plan, interpret, None)

    def all_blocks(tiles: Array, blocks: groups.Blocks) -> Array:
        rows, owners = (
            tiles.reshape(-1, x.shape[1]),
            jnp.where(blocks.counts > 0, blocks.owners, -1),
        )
        whole = dataclasses.replace(plan, problem=plan.problem._replace(rows=len(rows)))
        return _run(rows, weight.stack, product, whole, interpret, owners)

    return groups.by_blocks(all_blocks, x, weight.edges, plan.rows)


def _run(
    x: Array, weight: QuantizedArray, product: Product, plan: Plan, interpret: Any, owners: Any
) -> Array:
    weight = weight.with_layout("lanes")
    packed = TpuWeight(weight.words, weight.scales, weight.zeros, weight.meta_scales)
    with jax.enable_x64(False):  # Mosaic has no 64-bit indices
        result = matmul(x.astype(plan.problem.dtype), packed, plan, interpret, owners)
    return result[:, : product.columns(weight)].astype(product.out_dtype)


def _plan(x: Array, given: Weight | Grouped, product: Product) -> Plan | str:
    """Returns the plan, or what keeps the kernel from running."""
    if not (quantized := quantized_matrices((given,))):
        return "it takes only quantized weights"
    problem, chip = describe(x, weight := quantized[0], product), current_chip()
    if isinstance(given, Grouped):
        problem = problem._replace(rows=groups.block_size(x.shape[0], given.edges, least=16))
    if chip.generation < 4:
        return f"the TPU kernel needs v4 or newer, and this is v{chip.generation}"
    if problem.group not in (32, 64) and problem.group % SLAB:
        return f"the TPU kernel takes groups of 32, 64 or a multiple of 128, not {problem.group}"
    if x.dtype not in _FLOATS:
        return f"the TPU kernel takes bfloat16, float16 and float32, not {x.dtype}"
    if x.size == 0:
        return "x is empty"
    if (plan := plan_for(problem, chip)) is None:
        return f"the scales of {weight.inputs} inputs do not fit in the TPU's vector memory"
    return trial.product_objection(local_tpu(), x, (given,), product, plan, _run_one) or plan


def _run_one(x: Array, weights: tuple[QuantizedArray], product: Product, plan: Plan) -> Array:
    return run(x, weights[0], product, plan)
