"""`load`, which tells the layout from the files."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxint4.checkpoints import adapter as adapters
from jaxint4.checkpoints import dense, native, tensors
from jaxint4.checkpoints.checks import is_whole
from jaxint4.checkpoints.containers import Shapes, check_shapes, in_containers
from jaxint4.checkpoints.foreign import packed, peft
from jaxint4.checkpoints.native import DTYPES
from jaxint4.checkpoints.source import Location, Source, locate
from jaxint4.checkpoints.weights import prepare
from jaxint4.core.format import Format
from jaxint4.core.meshes import check_mesh, place_weight, shard, warn_of_copies
from jaxint4.core.paths import Patterns, select
from jaxint4.core.trees import map_weights, quantize
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.models.decoder import TABLES, Model, build_model, default_dtype, weight_shapes
from jaxint4.models.families import parse_config


def load(
    location: Location,
    dtype: DTypeLike | None = None,
    format: Format | None = None,
    mesh: Mesh | None = None,
    *,
    adapter: Location | None = None,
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
        mesh: Spread the weights over its axes "data" and "model"; see `make_mesh`.
        adapter: A folder from `finetune`, `save_adapter` or PEFT, to put on this base. Given as
            the location instead, it finds its own base.
        skip: Globs for layers to leave unquantized, such as "layers/0" or "down_proj".
        head_format: Quantize the embedding and the output head too, as with `Format("int8")`.
        like: For a plain tree: one with the same paths and shapes, whose containers the result
            takes. It may be float and abstract, as `nnx.eval_shape` makes a model.
        progress: Called with the count of weights read so far, and their total.
    """
    for fmt in (format, head_format):
        if not isinstance(fmt, Format | None):
            raise TypeError(f"A format is a jaxint4.Format, such as jaxint4.INT4; got {fmt!r}.")
    if skip and not format:
        raise ValueError("skip names layers to leave unquantized, so it needs a format.")
    dtype, mesh = float_type(dtype), None if mesh is None else check_mesh(mesh)
    source = locate(location, [native.MANIFEST, tensors.INDEX])
    manifest = native.find_manifest(source)
    if adapter is not None or peft.is_adapter(source) or adapters.is_adapter(source):
        if skip or head_format or like is not None:
            raise ValueError("An adapter needs its base as it was: no skip, head_format or like.")
        folder = source if adapter is None else locate(adapter, [native.MANIFEST])
        base = None if adapter is None else source
        read_adapted = _load_peft if peft.is_adapter(folder) else _load_adapted
        return read_adapted(folder, base, dtype, format, mesh=mesh, progress=progress)
    if manifest and manifest.kind == "tree":
        if dtype is not None or head_format:
            raise ValueError(f"{source} holds a plain tree; dtype and head_format are for models.")
        tree = native.read_tree(source, manifest, mesh, progress)
        tree = tree if mesh is None else shard(tree, mesh)
        tree = tree if like is None else in_containers(tree, like)
        return quantize(tree, format, skip=skip) if format else tree
    if like is not None:
        raise ValueError(f"{source} holds a model; like is for plain trees.")
    return _load_model(source, dtype, format, mesh, skip, head_format, progress)


def _load_model(
    source: Source,
    dtype: np.dtype | None,
    fmt: Format | None,
    mesh: Mesh | None,
    skip: Patterns = (),
    head_format: Format | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Model:
    files, manifest = source.files(), native.find_manifest(source)
    if files.text("config.json") is None:
        raise FileNotFoundError(f"{source} is not a checkpoint: it has no config.json.")
    settings = files.json("config.json")
    config = parse_config(settings)
    shapes = weight_shapes(config)
    formats = choose_formats(shapes, fmt, skip, head_format)
    if manifest:
        read = _read_native(source, manifest, shapes, mesh, None if fmt else progress)
        progress = progress if fmt else None  # it follows whichever takes the time
    elif foreign := packed.read_settings(source):
        read = packed.open_weights(source, foreign, shapes, mesh)
        settings.pop("quantization_config", None)  # it describes the files, not the model
        files = files.with_json("config.json", settings)
    else:
        read = dense.open_weights(source, shapes, mesh)

    weights = {}
    for path in shapes:
        weights[path] = prepare(path, read(path, formats.get(path)), dtype, formats.get(path))
        if mesh:
            weights[path] = place_weight(path, weights[path], mesh)
        if progress:
            progress(len(weights), len(shapes))
    if mesh:
        warn_of_copies(weights, mesh)
    if dtype is None:
        saved = float_type(manifest.dtype if manifest else None)
        dtype = default_dtype(weights["layers/0/q_proj/kernel"].dtype) if saved is None else saved
    return build_model(config, lambda path, _: weights[path], dtype, files)


def load_base(location: Location, fmt: Format | None, **options: Any) -> tuple[Model, Source]:
    """Returns a model to put adapters on, rounded to `fmt` unless it is quantized already."""
    source = locate(location, [native.MANIFEST, tensors.INDEX])
    if adapters.is_adapter(source) or peft.is_adapter(source):
        raise ValueError(f"{source} holds an adapter, not a base. Merge it first.")
    model = load(location, format=None if adapters.is_rounded(source) else fmt, **options)
    if not isinstance(model, Model):
        raise ValueError(f"{source} holds a plain tree, not a language model.")
    return model, source


def _load_adapted(
    folder: Source, base: Source | None, dtype: np.dtype | None, fmt: Format | None, **options: Any
) -> Model:
    adapter = adapters.read(folder)
    try:
        model, base = load_base(str(base or adapter.base), fmt or adapter.format, **options)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"The base of {folder} is missing: {error} If it has moved, give it as the model, with "
            "this folder as the adapter."
        ) from error
    adapters.check_base(adapter, model, base)
    if dtype is not None:  # only now, since rounding a narrowed weight gives other codes
        model = map_weights(lambda path, weight: prepare(path, weight, dtype, None), model)
        model = dataclasses.replace(model, dtype=dtype)
    return adapters.attach(model, adapter.weights)


def _load_peft(
    folder: Source, base: Source | None, dtype: np.dtype | None, fmt: Format | None, **options: Any
) -> Model:
    settings = peft.read_settings(folder)
    base = locate(base or peft.find_base(folder, settings), [native.MANIFEST, tensors.INDEX])
    manifest = native.find_manifest(base)
    if (manifest and manifest.kind != "model") or (base != folder and peft.is_adapter(base)):
        raise ValueError(f"{base} holds an adapter or a plain tree, not a base.")
    peft.check_basis(folder, settings, base)
    model = _load_model(base, dtype, fmt, **options)
    model = dataclasses.replace(model, files=peft.with_tokenizer(model.files, folder))
    return adapters.attach(model, peft.read(folder, settings, model))


def base_of_adapter(source: Source) -> Source | None:
    """Returns where an adapter's base is, or None for any other checkpoint."""
    if peft.is_adapter(source):
        return peft.find_base(source, peft.read_settings(source))
    return locate(adapters.read(source).base) if adapters.is_adapter(source) else None


def load_tokenizer(location: Location) -> Tokenizer:
    """Returns the tokenizer in a folder or a hub repository."""
    source = locate(location)
    files = source.files()
    if peft.is_adapter(source) and files.text("tokenizer.json") is None:
        files = peft.with_tokenizer(
            peft.find_base(source, peft.read_settings(source)).files(), source
        )
    return Tokenizer(files)


def float_type(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    if (dtype if isinstance(dtype, str) else jnp.dtype(dtype).name) not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}.")
    return jnp.dtype(dtype)


def choose_formats(
    shapes: Shapes, fmt: Format | None, skip: Patterns, head_format: Format | None
) -> dict[str, Format | None]:
    # A tied head has no path of its own, but skipping it is no mistake.
    skipped = select(dict.fromkeys([*shapes, *TABLES]), skip)
    kernels = {path for path in shapes if path.endswith("kernel")} - skipped
    if not kernels:
        raise ValueError(f"There is nothing to quantize: skip={skip!r} matches every layer.")
    return dict.fromkeys(kernels, fmt) | dict.fromkeys(set(TABLES) - skipped, head_format)


def _read_native(
    source: Source,
    manifest: native.Manifest,
    shapes: Shapes,
    mesh: Mesh | None,
    progress: Callable[[int, int], None] | None,
) -> dense.Reader:
    outline = native.read_outline(source, manifest)
    if not isinstance(outline, dict) or not all(map(is_whole, outline.values())):
        raise ValueError(f"{source} is damaged: its {native.MANIFEST} does not describe a model.")
    check_shapes({str(path): x.shape for path, x in outline.items()}, shapes, "config.json")
    weights = native.read_tree(source, manifest, mesh, progress)
    return lambda path, _: weights.pop(path)
