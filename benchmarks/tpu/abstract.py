"""TPUs and weights that are only described, for lowering on a machine without a TPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import jaxint4 as j4
from jaxint4.core.formats import packing

KINDS = {"v4": "TPU v4", "v5e": "TPU v5 lite", "v5p": "TPU v5", "v6e": "TPU v6 lite"}


def mesh_of(chip: str, data: int = 1, model: int = 1) -> AbstractMesh:
    device = AbstractDevice(KINDS[chip], num_cores=1, platform="tpu")
    return AbstractMesh(
        (data, model), ("data", "model"), (AxisType.Auto,) * 2, abstract_device=device
    )


def lower(fn: Callable[..., Any], mesh: AbstractMesh, *args: Any) -> str:
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",)).as_text()


def weight(inputs: int, outputs: int, fmt: j4.Format) -> j4.QuantizedArray:
    """What `quantize` gives on a TPU."""
    panels, groups = -(-outputs // 128), packing.padded_groups(inputs, fmt, "lanes")
    words, rows = packing.padded_inputs(inputs, "lanes") * fmt.bits // 32, -(-groups // 4)
    leaf: Any = jax.ShapeDtypeStruct
    return j4.QuantizedArray(
        leaf((panels, words, 128), jnp.uint32),
        leaf((panels, groups, 128), jnp.uint8 if fmt.double_quant else jnp.bfloat16),
        leaf((panels, rows, 128), f"uint{4 * fmt.bits}") if fmt.has_zero_points else None,
        leaf((panels, 2 * rows), jnp.int32) if fmt.double_quant else None,
        format=fmt,
        weight_shape=(inputs, outputs),
        in_axes=(0,),
        dtype=np.dtype(jnp.bfloat16),
        layout="lanes",
    )
