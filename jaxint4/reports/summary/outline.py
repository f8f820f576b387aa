"""Models and weights as shapes and types alone, which take no time or memory to make."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxint4.checkpoints import dense
from jaxint4.checkpoints.files import tensors
from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.foreign import packed, peft
from jaxint4.checkpoints.foreign.codes import Stored
from jaxint4.checkpoints.foreign.settings import Settings
from jaxint4.checkpoints.loading import DTYPES, choose_formats, float_type, load
from jaxint4.checkpoints.native import store as native
from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized
from jaxint4.core.checks import Location, local_path
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import default_layout
from jaxint4.core.paths import Patterns
from jaxint4.core.trees.leaves import map_weights
from jaxint4.models.decoder import Model, build_model, weight_shapes
from jaxint4.models.families import parse_config
from jaxint4.models.files import Files
from jaxint4.models.names import TABLES, module_name, tensor_name


def read_outline(location: Location, revision: str | None = None) -> Any:
    """Returns what `load` would, with shapes for arrays. Of a hub model it fetches no weights."""
    path = local_path(location)
    if path.is_file():
        if path.suffix.lower() != ".json":
            raise ValueError(f"{path} is not a config.json. Give that, or the checkpoint's folder.")
        if path.name != "config.json":  # the files beside it are some other model's
            settings = Source(path.parent).json(path.name)
            foreign = settings.get("quantization_config")
            return _from_config(settings, Settings(foreign) if foreign else None, None)
        location = path.parent
    source = locate(location, [native.MANIFEST], revision, tokenizer=False)
    manifest = native.find_manifest(source)
    if peft.is_adapter(source) or (manifest and manifest.kind not in ("model", "tree")):
        return load(location, revision=revision)  # which checks that the adapter fits its base
    if manifest:
        return _from_manifest(source, manifest)
    if not (settings := source.json("config.json")):
        raise FileNotFoundError(f"{source} is not a checkpoint: it has no config.json.")
    headers = None
    if has_weights(source) and not source.hub_id:
        headers, files = dense.open_tensors(source, Files().with_json("config.json", settings))
        settings = files.json("config.json")
    return _from_config(settings, packed.read_settings(source), headers)


def has_weights(source: Source) -> bool:
    """Whether the folder holds weights now. An index of absent shards is not enough."""
    return any(source.folder.glob("*.safetensors")) or (source.folder / native.ARRAYS).is_dir()


def converted(
    model: Model,
    dtype: DTypeLike | None,
    fmt: Format | None,
    skip: Patterns,
    head_format: Format | None,
) -> Model:
    """Returns the outline that these arguments of `load` would give."""
    formats = choose_formats(weight_shapes(model.config), fmt, skip, head_format)
    if (chosen := float_type(dtype)) is not None:
        model = dataclasses.replace(model, dtype=chosen)

    def convert(path: str, weight: Any) -> Any:
        wanted = formats.get(path)
        if is_lora(weight):
            return dataclasses.replace(weight, base=convert(path, weight.base))
        if is_quantized(weight):
            if wanted not in (None, weight.format):
                raise ValueError(f"{path} is quantized already ({weight.format}).")
            return weight
        if dtype is not None and (
            path not in TABLES or model.dtype.itemsize < weight.dtype.itemsize
        ):
            weight = ShapeDtypeStruct(weight.shape, model.dtype)
        return _rounded(weight.shape, weight.dtype, wanted, path in TABLES) if wanted else weight

    return map_weights(convert, model)


def once_per_shape[T](fn: Callable[[Any], T]) -> Callable[[Any], T]:
    """Returns `fn` of a weight's outline, remembered, since a model repeats a few shapes."""
    remembered = functools.cache(lambda tree, leaves: fn(tree.unflatten(leaves)))

    def call(weight: Any) -> T:
        leaves, tree = jax.tree.flatten(weight)
        return remembered(tree, tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    return call


def packed_here(weight: Any) -> Any:
    """Returns a weight's outline as the default device holds it."""

    def repack(node: Any) -> Any:
        if not is_quantized(node) or node.layout == default_layout():
            return node
        return jax.eval_shape(lambda one: one.with_layout(default_layout()), node)

    return jax.tree.map(repack, weight, is_leaf=is_quantized)


def _rounded(shape: tuple[int, ...], dtype: Any, fmt: Format, is_table: bool) -> QuantizedArray:
    return _rounded_in(default_layout(), shape, np.dtype(dtype), fmt, int(is_table))


@functools.lru_cache
def _rounded_in(_layout: str, shape: Any, dtype: Any, fmt: Format, axis: int) -> QuantizedArray:
    return jax.eval_shape(
        lambda weight: quantize_array(weight, fmt, axes=axis), ShapeDtypeStruct(shape, dtype)
    )


def _from_manifest(source: Source, manifest: native.Manifest) -> Any:
    tree = native.read_outline(source, manifest)
    if manifest.kind == "tree":
        return tree
    config = parse_config(source.json("config.json"))
    if weight_shapes(config) != {path: weight.shape for path, weight in tree.items()}:
        raise ValueError(f"The weights of {source} are not those that its config.json describes.")
    return build_model(config, lambda path, _: tree[path], float_type(manifest.dtype))


def _from_config(
    settings: dict[str, Any], foreign: Settings | None, headers: tensors.Tensors | None
) -> Model:
    """Types come from the files' headers if there are any, and else from the config."""
    config = parse_config(settings)
    named = settings.get("dtype") or settings.get("torch_dtype")
    usual = jnp.dtype(named if named in DTYPES else "bfloat16")
    stored = packed.stored_layers(foreign, weight_shapes(config), headers) if foreign else {}

    def type_of(name: str) -> np.dtype:
        if headers and name not in headers:
            raise ValueError(f"The checkpoint lacks {name}, which its config needs.")
        return tensors.TYPES.get(headers.type_name(name), usual) if headers else usual

    def weight(path: str, shape: tuple[int, ...]) -> Any:
        if path not in stored:
            return ShapeDtypeStruct(shape, type_of(tensor_name(path)))
        layer, dtype = stored[path], type_of(tensor_name("norm"))
        name = next((name for name in ("scales", "weight_scale") if name in layer.tensors), None)
        scales = type_of(f"{module_name(path)}.{name}") if name else np.dtype("float32")
        return _foreign(
            _rounded(shape, dtype, layer.format, path in TABLES), layer, scales, foreign
        )

    return build_model(config, weight)


def _foreign(like: QuantizedArray, layer: Stored, scales: np.dtype, settings: Any) -> Any:
    """Another tool's weight keeps its own type of scales, and act-order's permutation."""
    is_shuffled = "weight_g_idx" in layer.tensors or (
        "g_idx" in layer.tensors and settings.flag("desc_act")
    )
    is_shuffled &= like.format.group_count(like.inputs) > 1
    changes: dict[str, Any] = {
        "scales": ShapeDtypeStruct(like.scales.shape, scales),
        "order": ShapeDtypeStruct((like.inputs,), np.int32) if is_shuffled else None,
    }
    return dataclasses.replace(like, **changes)
