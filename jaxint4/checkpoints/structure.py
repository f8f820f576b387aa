"""A pytree's structure as JSON, since Orbax stores only its arrays."""

import dataclasses
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint4.core.array import QuantizedArray
from jaxint4.core.format import Format
from jaxint4.core.lora import LoraArray
from jaxint4.core.packing import default_layout
from jaxint4.core.paths import path_name

_PACKED = ("words", "scales", "zeros", "meta_scales", "order")
_SCALARS = (type(None), bool, int, float, str)


def describe(node: Any, arrays: list[Any]) -> Any:
    """Returns JSON for a tree, and moves its arrays to `arrays`.

    Containers other than lists and tuples become dicts, so that reading builds no foreign class.
    """
    node = _unboxed(node)
    if type(node) in _SCALARS:
        return node
    if isinstance(node, LoraArray):
        return {
            "lora": [describe(part, arrays) for part in (node.base, node.a, node.b)],
            "scale": node.scale,
            "dropout": node.dropout,
            "dtype": node.compute_dtype.name,
        }
    if isinstance(node, QuantizedArray):
        node = node.with_layout("panels")
        packed = {name: describe(getattr(node, name), arrays) for name in _PACKED}
        return {
            "quantized": packed,
            "format": dataclasses.asdict(node.format),
            "weight_shape": node.weight_shape,
            "in_axes": node.in_axes,
            "dtype": node.dtype.name,
        }
    if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
        data = describe(jax.random.key_data(node), arrays)
        return {"key": data, "impl": str(jax.random.key_impl(node))}
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        if not node.size:  # Orbax refuses these
            return {"empty": node.shape, "dtype": node.dtype.name}
        arrays.append(node if isinstance(node, jax.Array) else np.asarray(node))
        return {"array" if isinstance(node, jax.Array) else "numpy": len(arrays) - 1}
    if type(node) in (list, tuple):
        return {type(node).__name__: [describe(child, arrays) for child in node]}
    return {"dict": [[key, describe(child, arrays)] for key, child in _children(node)]}


def rebuild(node: Any, arrays: list[Any]) -> Any:
    """The inverse of `describe`. Quantized weights come back packed for the default device.

    Given `jax.ShapeDtypeStruct`s, it returns an outline of the tree as it is stored.
    """
    is_outline = isinstance(arrays[0], jax.ShapeDtypeStruct)
    match node:
        case {"array": index} | {"key": {"array": index}} if is_outline:
            return arrays[index]
        case {"array": index}:
            if not isinstance(arrays[index], jax.Array):  # else it was read onto a mesh
                arrays[index] = jax.device_put(arrays[index])  # frees the host's copy as it goes
            return arrays[index]
        case {"numpy": index}:
            return arrays[index]
        case {"quantized": packed}:
            return QuantizedArray(
                **{name: rebuild(packed.get(name), arrays) for name in _PACKED},
                format=Format(**node["format"]),
                weight_shape=tuple(node["weight_shape"]),
                in_axes=tuple(node["in_axes"]),
                dtype=jnp.dtype(node["dtype"]),
                layout="panels",
            ).with_layout("panels" if is_outline else default_layout())
        case {"lora": parts, "scale": scale, "dropout": dropout, "dtype": dtype}:
            base, a, b = (rebuild(part, arrays) for part in parts)
            return LoraArray(base, a, b, scale, dropout, jnp.dtype(dtype))
        case {"key": data, "impl": impl}:
            return jax.random.wrap_key_data(rebuild(data, arrays), impl=impl)
        case {"empty": shape, "dtype": dtype}:
            return jnp.zeros(shape, dtype)
        case {"list": children}:
            return [rebuild(child, arrays) for child in children]
        case {"tuple": children}:
            return tuple(rebuild(child, arrays) for child in children)
        case {"dict": items}:
            return {key: rebuild(child, arrays) for key, child in items}
    if type(node) not in _SCALARS:
        raise ValueError(f"unknown entry {node!r}")
    return node


def _unboxed(node: Any) -> Any:
    """Returns what one of Flax's boxes holds, and anything else as it is."""
    if "flax" not in sys.modules:
        return node
    from jaxint4.core import variables

    return variables.unbox(node) if variables.is_box(node) else node


def _children(node: Any) -> list[tuple[str | int, Any]]:
    if jax.tree_util.all_leaves([node]):
        raise TypeError(f"A checkpoint holds arrays, numbers and text, not {type(node).__name__}.")
    if isinstance(node, dict):
        items = list(node.items())
    else:
        entries = jax.tree_util.flatten_one_level_with_keys(node)[0]
        items = [(getattr(key, "key", path_name((key,))), child) for key, child in entries]
    if odd := [key for key, _ in items if type(key) not in _SCALARS]:
        raise TypeError(f"A checkpoint's keys are numbers or text, not {odd[0]!r}.")
    return items
