"""Between plain matrices of codes and scales, and a packed weight."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxint4.calibration.solver.feedback import Rounded
from jaxint4.core.arrays.quantized import QuantizedArray, pack
from jaxint4.core.formats.packing import GROUPS_PER_ROW, PANEL, from_panels, pair_panels, to_panels
from jaxint4.core.formats.scales import read_scales, store_scales

_LEAST_BITS = 0x0080  # bfloat16's smallest normal number


def grid_of(weight: QuantizedArray) -> tuple[Array, Array | None]:
    """Returns float32 scales, and zero points, as [groups, outputs]."""
    _, scales, zeros = weight.unpack()
    zeros = None if zeros is None else from_panels(zeros)[:, : weight.outputs]
    return from_panels(scales)[:, : weight.outputs].astype(jnp.float32), zeros


def with_codes(weight: QuantizedArray, codes: Array) -> QuantizedArray:
    """Returns the weight with codes [inputs, outputs] in place of its own, on the same grid."""
    packed = _pack(weight, to_panels(codes), weight.panels()[1], None, None)
    return dataclasses.replace(weight, words=packed.words)


def with_scales(weight: QuantizedArray, scales: Array) -> QuantizedArray:
    """Returns the weight with the storable scales nearest to float32[panels, groups, 64]."""
    if weight.meta_scales is None:
        stored, meta = scales.astype(weight.scales.dtype), None
    else:
        stored, meta = store_scales(scales, weight.format)
    if weight.layout == "lanes":
        stored, meta = jax.tree.map(pair_panels, (stored, meta))
    return dataclasses.replace(weight, scales=stored, meta_scales=meta)


def rounder(like: QuantizedArray) -> Callable[[Array, Array, Array], Array]:
    """Returns `store(group, columns, scales)`: the nearest scales that `like` can hold there.

    Double-quantized scales keep the meta-scales of `like`, so that codes can be chosen against
    each scale as it will be stored, before its neighbours are known.
    """

    def store(group: Array, columns: Array, scales: Array) -> Array:
        plain = store_scales(scales, dataclasses.replace(like.format, double_quant=None))[0]
        if (metas := like.panels()[3]) is None:
            return plain.astype(jnp.float32)
        meta = metas[columns // PANEL, group // GROUPS_PER_ROW]
        codes = _scale_codes(plain, meta[None]).T[:, None]
        return read_scales(codes, meta[:, None])[:, 0].T.astype(jnp.float32)

    return store


def with_rounded(like: QuantizedArray, rounded: Rounded) -> QuantizedArray:
    """Packs codes, and scales that came from `rounder(like)`."""
    scales, meta = to_panels(rounded.scales.astype(jnp.bfloat16)), like.panels()[3]
    if meta is not None:
        each = jnp.repeat(meta, GROUPS_PER_ROW, axis=1)[:, : scales.shape[1], None]
        scales = _scale_codes(scales, each)
    zeros = None if rounded.zeros is None else to_panels(rounded.zeros)
    return _pack(like, to_panels(rounded.codes), scales, zeros, meta)


def _scale_codes(scales: Array, meta: Array) -> Array:
    """The inverse of `read_scales`, for bfloat16 scales."""
    top, stride = meta >> 16, meta & 0xFFFF
    bits = lax.bitcast_convert_type(scales, jnp.uint16).astype(jnp.int32)
    most = jnp.minimum(255, (top - _LEAST_BITS) // stride)
    return jnp.clip((top - bits + stride // 2) // stride, 0, most).astype(jnp.uint8)


def _pack(
    like: QuantizedArray, codes: Array, scales: Array, zeros: Array | None, meta: Array | None
) -> QuantizedArray:
    names = "format", "weight_shape", "in_axes", "dtype", "layout", "split"
    return pack(codes, scales, zeros, meta, **{name: getattr(like, name) for name in names})
