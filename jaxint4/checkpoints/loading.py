"""`load`, which tells the layout from the files."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxint4.checkpoints import dense, native, tensors
from jaxint4.checkpoints.source import Location, Source, locate
from jaxint4.checkpoints.weights import prepare
from jaxint4.core.format import Format
from jaxint4.core.paths import Patterns, list_names, select
from jaxint4.core.trees import map_weights, named_leaves, quantize
from jaxint4.models.decoder import TABLES, build_model, default_dtype, weight_shapes
from jaxint4.models.families import parse_config
from jaxint4.models.tokenizer import Tokenizer

DTYPES = ("float32", "bfloat16", "float16")
Shapes = dict[str, tuple[int, ...]]


def load(
    location: Location,
    dtype: DTypeLike | None = None,
    format: Format | None = None,
    *,
    skip: Patterns = (),
    head_format: Format | None = None,
    like: Any = None,
    progress: Callable[[int, int], None] | None = None,
) -> Any:
    """Returns the model, or the plain tree, in a folder or a hub repository.

    Args:
        location: A folder, or a hub id such as "HuggingFaceTB/SmolLM2-135M-Instruct".
        dtype: The type of activations and float weights; a 16-bit embedding or head is never
            widened. By default weights keep their type, and activations share it, except on a
            CPU, where they are float32.
        format: Quantize each linear layer as it is read.
        skip: Globs for layers to leave out of that, such as "layers/0" or "down_proj".
        head_format: Quantize the embedding and the output head too, as with `Format("int8")`.
        like: For a plain tree: one with the same paths, whose containers the result takes.
        progress: Called with the count of weights read so far, and their total.
    """
    for fmt in (format, head_format):
        if not isinstance(fmt, Format | None):
            raise TypeError(f"A format is a jaxint4.Format, such as jaxint4.INT4; got {fmt!r}.")
    if skip and not format:
        raise ValueError("skip names layers to leave unquantized, so it needs a format.")
    dtype = _float_type(dtype)
    source = locate(location, [native.MANIFEST, tensors.INDEX])
    manifest = native.read_manifest(source) if (source.folder / native.MANIFEST).exists() else None
    if manifest and manifest.kind == "tree":
        if dtype is not None or head_format:
            raise ValueError(f"{source} holds a plain tree; dtype and head_format are for models.")
        tree = native.read_tree(source, manifest)
        tree = tree if like is None else _in_containers(tree, like)
        return quantize(tree, format, skip=skip) if format else tree
    if like is not None:
        raise ValueError(f"{source} holds a model; like is for plain trees.")

    files = source.files()
    if files.text("config.json") is None:
        raise FileNotFoundError(f"{source} is not a checkpoint: it has no config.json.")
    settings = files.json("config.json")
    config = parse_config(settings)
    shapes = weight_shapes(config)
    formats = _formats(shapes, format, skip, head_format)
    read = _open_native(source, manifest, shapes) if manifest else _open(source, settings, shapes)

    weights = {}
    for path in shapes:
        weights[path] = prepare(path, read(path), dtype, formats.get(path))
        if progress:
            progress(len(weights), len(shapes))
    if dtype is None:
        saved = _float_type(manifest.dtype if manifest else None)
        dtype = default_dtype(weights["layers/0/q_proj/kernel"].dtype) if saved is None else saved
    return build_model(config, lambda path, _: weights[path], dtype, files)


def load_tokenizer(location: Location) -> Tokenizer:
    """Returns the tokenizer in a folder or a hub repository."""
    return Tokenizer(locate(location).files())


def _float_type(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    if (dtype if isinstance(dtype, str) else jnp.dtype(dtype).name) not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}.")
    return jnp.dtype(dtype)


def _formats(
    shapes: Shapes, fmt: Format | None, skip: Patterns, head_format: Format | None
) -> dict[str, Format | None]:
    # A tied head has no path of its own, but skipping it is no mistake.
    skipped = select(dict.fromkeys([*shapes, *TABLES]), skip)
    kernels = {path for path in shapes if path.endswith("kernel")} - skipped
    if not kernels:
        raise ValueError(f"There is nothing to quantize: skip={skip!r} matches every layer.")
    return dict.fromkeys(kernels, fmt) | dict.fromkeys(set(TABLES) - skipped, head_format)


def _open(source: Source, settings: dict[str, Any], shapes: Shapes) -> Callable[[str], Any]:
    if foreign := settings.get("quantization_config"):
        method = foreign.get("quant_method") if isinstance(foreign, dict) else foreign
        raise ValueError(
            f"{source} was quantized with {method!r}, which cannot be read. "
            "Start from the float model."
        )
    return dense.open_weights(source, shapes)


def _open_native(source: Source, manifest: native.Manifest, shapes: Shapes) -> Callable[[str], Any]:
    weights = native.read_tree(source, manifest)
    _check_shapes({path: weight.shape for path, weight in weights.items()}, shapes, "config.json")
    return weights.pop


def _in_containers(tree: Any, like: Any) -> Any:
    found = {leaf.names[0]: leaf.value for leaf in named_leaves(tree)}
    wanted = {name: np.shape(leaf.value) for leaf in named_leaves(like) for name in leaf.names}
    _check_shapes({name: np.shape(value) for name, value in found.items()}, wanted, "like")
    return map_weights(lambda name, _: found[name], like)


def _check_shapes(found: Shapes, wanted: Shapes, what: str) -> None:
    if odd := [path for path in found | wanted if found.get(path) != wanted.get(path)]:
        raise ValueError(f"The checkpoint and {what} disagree about {list_names(odd)}.")
