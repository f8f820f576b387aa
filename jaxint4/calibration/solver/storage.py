"""Converting between plain matrices of codes and scales, and a packed weight."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxint4.calibration.solver.feedback import Rounded
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.packing import GROUPS_PER_ROW, PANEL, from_panels, pair_panels, to_panels
from jaxint4.core.formats.scales import meta_per_group, to_bfloat16


def grid_of(weight: QuantizedArray) -> tuple[Array, Array | None]:
    """Returns float32 scales, and zero points, as [groups, outputs]."""
    _, scales, zeros = weight.unpack()
    zeros = None if zeros is None else from_panels(zeros)[:, : weight.outputs]
    return from_panels(scales)[:, : weight.outputs].astype(jnp.float32), zeros


def with_codes(weight: QuantizedArray, codes: Array) -> QuantizedArray:
    """Returns the weight with codes [inputs, outputs] in place of its own, on the same grid."""
    packed = weight.with_unpacked(to_panels(codes), weight.panels()[1], None, None)
    return dataclasses.replace(weight, words=packed.words)


def with_scales(weight: QuantizedArray, scales: Array) -> QuantizedArray:
    """Returns the weight with the storable scales nearest to float32[panels, groups, 64]."""
    stored, meta = weight.format.scale_codec.store(scales, weight.scales.dtype)
    if weight.layout == "lanes":
        stored, meta = jax.tree.map(pair_panels, (stored, meta))
    return dataclasses.replace(weight, scales=stored, meta_scales=meta)


def rounder(like: QuantizedArray) -> Callable[[Array, Array, Array], Array]:
    """Returns `store(group, columns, scales)`: the nearest scales that `like` can hold there.

    Double-quantized scales keep the meta-scales of `like`, so that codes can be chosen against
    each scale as it will be stored, before its neighbours are known.
    """
    codec, metas = like.format.scale_codec, like.panels()[3]

    def store(group: Array, columns: Array, scales: Array) -> Array:
        meta = None if metas is None else metas[columns // PANEL, group // GROUPS_PER_ROW][None]
        return codec.decode(codec.encode(to_bfloat16(scales), meta), meta).astype(jnp.float32)

    return store


def with_rounded(like: QuantizedArray, rounded: Rounded) -> QuantizedArray:
    """Packs codes, and scales that came from `rounder(like)`."""
    scales, meta = to_panels(rounded.scales.astype(jnp.bfloat16)), like.panels()[3]
    scales = like.format.scale_codec.encode(scales, meta_per_group(meta, scales.shape[1]))
    zeros = None if rounded.zeros is None else to_panels(rounded.zeros)
    return like.with_unpacked(to_panels(rounded.codes), scales, zeros, meta)
