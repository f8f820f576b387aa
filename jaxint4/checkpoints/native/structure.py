"""A pytree's structure as JSON, since Orbax stores only its arrays."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint4.checkpoints.checks import check_order, check_packing, holds_codes
from jaxint4.core.arrays.lora import LoraArray
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import default_layout
from jaxint4.core.paths import path_name

MOST_DEPTH = 100
# Version 2 added these keys. They are written only when set, so that the rest stays version 1.
ADDED = ("activations", "rotation", "smoothing", "dropout_key", "path")
_PACKED = ("words", "scales", "zeros", "meta_scales", "order", "smoothing")
_SCALARS = (type(None), bool, int, float, str)


def describe(tree: Any, arrays: list[Any]) -> Any:
    """Returns JSON for a tree, and moves its arrays to `arrays`.

    Containers other than lists and tuples become dicts, so that loading runs no user class.
    """
    shared: dict[int, tuple[Any, Any]] = {}  # a variable that layers share is stored once

    def visit(node: Any, *path: Any) -> Any:
        if len(path) > MOST_DEPTH:
            raise ValueError(f"The tree is nested more than {MOST_DEPTH} deep, or holds itself.")
        if (value := _unboxed(node)) is not node:
            if id(node) not in shared:
                shared[id(node)] = node, visit(value, *path)
            return shared[id(node)][1]
        if type(node) in _SCALARS:
            return node
        if isinstance(node, LoraArray):
            return _without_unset(
                lora=[visit(getattr(node, name), *path, name) for name in ("base", "a", "b")],
                scale=float(node.scale),
                dropout=float(node.dropout),
                dtype=node.compute_dtype.name,
                dropout_key=visit(node.key, *path, "key"),
            )
        if isinstance(node, QuantizedArray):
            if holds_codes(node):
                node.check_leaves()
                node = _with_meta_type(node.with_layout("panels"), np.float32)
            packed = {name: visit(getattr(node, name), *path, name) for name in _PACKED}
            return {
                "quantized": _without_unset(**packed),
                "format": describe_format(node.format),
                "weight_shape": list(node.weight_shape),
                "in_axes": list(node.in_axes),
                "dtype": node.dtype.name,
            }
        if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
            data = visit(jax.random.key_data(node), *path)
            return {"key": data, "impl": str(jax.random.key_impl(node))}
        if isinstance(node, jax.Array | np.ndarray | np.generic) and _is_number(node.dtype):
            return _describe_array(node, arrays)
        if type(node) in (list, tuple):
            return {type(node).__name__: [visit(child, *path, i) for i, child in enumerate(node)]}
        items = _children(node, "/".join(map(str, path)) or "the tree")
        return {"dict": [[_describe_key(key), visit(child, *path, key)] for key, child in items]}

    return visit(tree)


def describe_format(fmt: Format) -> dict[str, Any]:
    return _without_unset(**dataclasses.asdict(fmt))


def rebuild(tree: Any, arrays: list[Any]) -> Any:
    """The inverse of `describe`. Quantized weights come back packed for the default device.

    Given `jax.ShapeDtypeStruct`s, it returns an abstract tree, packed as it is stored. An entry
    with an unknown field is a ValueError.
    """
    is_abstract = any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays[:1])

    def visit(node: Any, *path: Any) -> Any:
        if len(path) > MOST_DEPTH:
            raise ValueError(f"its tree is nested more than {MOST_DEPTH} deep.")
        if type(node) in _SCALARS:
            return node
        match node, len(node) - ("dropout_key" in node):
            case ({"array": int(index)} | {"numpy": int(index)}, 1) if 0 <= index < len(arrays):
                if "array" in node and _suits_a_device(arrays[index]):
                    arrays[index] = jax.device_put(arrays[index])  # frees the host's copy
                return arrays[index]
            case {"quantized": dict(parts), "format": dict()}, 5 if parts.keys() <= {*_PACKED}:
                leaves = {name: visit(parts.get(name), *path, name) for name in _PACKED}
                return _quantized(node, leaves, "/".join(map(str, path)) or "the weight")
            case {"lora": [_, _, _] as parts, "scale": scale, "dropout": dropout}, 4 if (
                np.isfinite(scale + 0.0) and 0 <= dropout < 1
            ):
                base, a, b, key = (
                    visit(x, *path, "lora") for x in (*parts, node.get("dropout_key"))
                )
                return LoraArray(base, a, b, scale, dropout, _float_type(node["dtype"]), key)
            case {"key": {"array": _} | {"empty": _} as data, "impl": str(impl)}, 2:
                data = visit(data, *path)
                return data if is_abstract else jax.random.wrap_key_data(data, impl=impl)
            case {"empty": [*shape], "dtype": dtype}, 2 if 0 in shape:
                return jnp.zeros(shape, number_type(dtype))
            case ({"list": [*children]} | {"tuple": [*children]}, 1):
                made = [visit(child, *path, i) for i, child in enumerate(children)]
                return made if "list" in node else tuple(made)
            case {"dict": [*items]}, 1:
                made_by_key = {_key(key): visit(child, *path, key) for key, child in items}
                if len(made_by_key) == len(items):
                    return made_by_key
        raise ValueError(f"it has an entry that is not understood: {repr(node)[:200]}")

    return visit(tree)


def keys_in(described: Any) -> Iterator[str]:
    """Yields every key in the JSON. The saved tree's own keys are list items, so not those."""
    waiting = [described]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield from node
            waiting += node.values()
        elif isinstance(node, list):
            waiting += node


def number_type(name: Any) -> np.dtype:
    if not (isinstance(name, str) and name.isidentifier() and _is_number(jnp.dtype(name))):
        raise ValueError(f"{name!r} is not a type of number.")
    return jnp.dtype(name)


def _float_type(name: Any) -> np.dtype:
    if not jnp.issubdtype(dtype := number_type(name), jnp.floating):
        raise ValueError(f"a weight cannot have the type {name}.")
    return dtype


def _is_number(dtype: Any) -> bool:
    return dtype.kind != "m" and (dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number))


def _suits_a_device(array: Any) -> bool:
    """64-bit arrays stay in NumPy unless `jax_enable_x64` is on, since JAX would narrow them."""
    return (
        isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    )


def _without_unset(**entries: Any) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None or key not in ADDED}


def _describe_array(array: Any, arrays: list[Any]) -> dict[str, Any]:
    if not array.size:  # Orbax refuses these
        return {"empty": list(array.shape), "dtype": array.dtype.name}
    is_jax = isinstance(array, jax.Array)
    arrays.append(array if is_jax else np.asarray(array, array.dtype.name))  # in this byte order
    return {"array" if is_jax else "numpy": len(arrays) - 1}


def _quantized(node: dict[str, Any], leaves: dict[str, Any], name: str) -> QuantizedArray:
    weight = QuantizedArray(
        **leaves,
        format=Format(**node["format"]),
        weight_shape=tuple(node["weight_shape"]),
        in_axes=tuple(node["in_axes"]),
        dtype=_float_type(node["dtype"]),
        layout="panels",
    )
    if not holds_codes(weight):
        return dataclasses.replace(weight, layout=default_layout())
    weight = _with_meta_type(weight, np.int32)
    check_packing(name, weight)
    if isinstance(weight.words, jax.ShapeDtypeStruct):
        return weight
    check_order(name, weight)
    return weight.with_layout(default_layout())


def _with_meta_type(weight: QuantizedArray, dtype: type) -> QuantizedArray:
    """Bit-casts the meta-scales, which are float32 in files and int32 in memory."""
    meta: Any = weight.meta_scales
    if str(getattr(meta, "dtype", None)) not in ("float32", "int32"):
        return weight
    meta = meta.update(dtype=dtype) if isinstance(meta, jax.ShapeDtypeStruct) else meta.view(dtype)
    return dataclasses.replace(weight, meta_scales=meta)


def _unboxed(node: Any) -> Any:
    """Returns what one of Flax's boxes holds, and anything else as it is."""
    if "flax" not in sys.modules:
        return node
    from jaxint4.core.trees import variables

    return variables.unbox(node) if variables.is_box(node) else node


def _children(node: Any, name: str) -> list[tuple[Any, Any]]:
    if jax.tree_util.all_leaves([node]):
        kind = f"an array of {node.dtype}" if isinstance(node, np.ndarray) else type(node).__name__
        raise TypeError(f"A checkpoint holds arrays, numbers and text, but {name} is {kind}.")
    if isinstance(node, dict):
        return list(node.items())
    entries = jax.tree_util.flatten_one_level_with_keys(node)[0]
    return [(getattr(key, "key", path_name((key,))), child) for key, child in entries]


def _describe_key(key: Any) -> Any:
    parts = list(key) if type(key) is tuple else [key]
    if any(type(part) not in _SCALARS for part in parts):
        raise TypeError(f"A checkpoint's keys are numbers, text or tuples of those, not {key!r}.")
    return {"path": parts} if type(key) is tuple else key


def _key(described: Any) -> Any:
    return tuple(described["path"]) if isinstance(described, dict) else described
