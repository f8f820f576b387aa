"""`load`, which tells the layout from the files."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxint4.checkpoints import adapter as adapters
from jaxint4.checkpoints import card, dense
from jaxint4.checkpoints.bases import Base
from jaxint4.checkpoints.checks import is_whole
from jaxint4.checkpoints.files import tensors
from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.foreign import packed, peft
from jaxint4.checkpoints.native import store as native
from jaxint4.checkpoints.native.containers import Shapes, check_shapes, in_containers
from jaxint4.checkpoints.native.store import DTYPES
from jaxint4.checkpoints.weights import prepare
from jaxint4.core.checks import Location
from jaxint4.core.formats.format import Format
from jaxint4.core.paths import Patterns, select
from jaxint4.core.trees.leaves import map_weights
from jaxint4.core.trees.meshes import check_mesh, place_weight, shard, warn_of_copies
from jaxint4.core.trees.quantizing import quantize
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.models.decoder import Model, build_model, weight_shapes
from jaxint4.models.families import parse_config
from jaxint4.models.files import RESCALED, Files
from jaxint4.models.names import TABLES

_DESCRIPTIONS = native.MANIFEST, tensors.INDEX, *card.NAMES  # fetched before any weights


def load(
    location: Location | Source,
    dtype: DTypeLike | None = None,
    format: Format | None = None,
    mesh: Mesh | None = None,
    *,
    revision: str | None = None,
    adapter: Location | Source | None = None,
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
        revision: For a hub id: a branch, a tag or a commit.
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
    source = locate(location, _DESCRIPTIONS, revision)
    manifest = native.find_manifest(source)
    if adapter is not None or is_adapter(source):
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
    config, foreign = parse_config(files.json("config.json")), None
    choose_formats(weight_shapes(config), fmt, skip, head_format)  # before weights are fetched
    if not manifest:
        if foreign := packed.read_settings(source):
            packed.reader(foreign)
        stored, files = dense.open_tensors(source, files)
        config = parse_config(files.json("config.json"))
    shapes = weight_shapes(config)
    formats = choose_formats(shapes, fmt, skip, head_format)
    if manifest:
        read = _read_native(source, manifest, shapes, mesh, None if fmt else progress)
        progress = progress if fmt else None  # it follows whichever takes the time
    elif foreign:
        read = packed.open_weights(stored, source, foreign, shapes, mesh)
        settings = files.json("config.json")
        settings.pop("quantization_config", None)  # it describes the files, not the model
        files = files.with_json("config.json", settings)
    else:
        read = dense.open_weights(stored, source, shapes, mesh)
    # Our card gives the method. Without one, the awq layout means the awq method.
    made = card.read(source.folder)
    if made.is_rescaled if made else foreign and foreign.get("quant_method") == "awq":
        files = files.with_config(**{RESCALED: True})

    weights = {}
    for path in shapes:
        weights[path] = prepare(path, read(path, formats.get(path)), dtype, formats.get(path))
        if mesh:
            weights[path] = place_weight(path, weights[path], mesh)
        if progress:
            progress(len(weights), len(shapes))
    if mesh:
        warn_of_copies(weights, mesh)
    if dtype is None and manifest:
        dtype = float_type(manifest.dtype)
    return build_model(config, lambda path, _: weights[path], dtype, files)


def is_adapter(source: Source) -> bool:
    return peft.is_adapter(source) or adapters.is_adapter(source)


def load_base(source: Source, fmt: Format | None, **options: Any) -> Model:
    """Returns a model to put adapters on, rounded to `fmt` unless it is quantized already."""
    source.fetch(_DESCRIPTIONS)
    if is_adapter(source):
        raise ValueError(f"{source} holds an adapter, not a base. Merge it first.")
    model = load(source, format=None if adapters.is_rounded(source) else fmt, **options)
    if not isinstance(model, Model):
        raise ValueError(f"{source} holds a plain tree, not a language model.")
    return model


def _load_recorded(
    known: Base, base: Source, dtype: np.dtype | None, fmt: Format | None, **options: Any
) -> Model:
    """Loads the base that an adapter records, or refuses another."""
    model = load_base(base, fmt or known.format, **options)
    known.check(model, base)
    if dtype is None:
        return model
    # Only now, since rounding a narrowed weight gives other codes.
    model = map_weights(lambda path, weight: prepare(path, weight, dtype, None), model)
    return dataclasses.replace(model, dtype=dtype)


def _load_adapted(
    folder: Source, base: Source | None, dtype: np.dtype | None, fmt: Format | None, **options: Any
) -> Model:
    weights, known = adapters.read(folder)
    model = _load_recorded(known, base or known.find(folder), dtype, fmt, **options)
    return adapters.attach(_with_files_of(folder, model), weights)


def _load_peft(
    folder: Source, base: Source | None, dtype: np.dtype | None, fmt: Format | None, **options: Any
) -> Model:
    settings = peft.read_settings(folder)
    base = locate(base or peft.find_base(folder, settings), _DESCRIPTIONS)
    manifest = native.find_manifest(base)
    if (manifest and manifest.kind != "model") or (base != folder and peft.is_adapter(base)):
        raise ValueError(f"{base} holds an adapter or a plain tree, not a base.")
    if (known := peft.recorded_base(folder)) and not known.has_files_of(base):
        model = _load_recorded(known, base, dtype, fmt, **options)
    else:
        model = _load_model(base, dtype, fmt, **options)
    if not known:
        peft.check_not_rescaled(folder, settings, base, model)
    return adapters.attach(_with_files_of(folder, model), peft.read(folder, settings, model))


def _with_files_of(adapter: Source, model: Model) -> Model:
    return dataclasses.replace(model, files=model.files.under(adapter.files()))


def base_of_adapter(source: Source) -> Source | None:
    """Returns where an adapter's base is, or None for any other checkpoint."""
    if peft.is_adapter(source):
        return peft.find_base(source, peft.read_settings(source))
    return adapters.read(source).base.find(source) if adapters.is_adapter(source) else None


def load_tokenizer(
    location: Location | Source, *, revision: str | None = None, adapter: Location | None = None
) -> Tokenizer:
    """Returns the tokenizer of the model that `load` gives for the same arguments."""
    return Tokenizer(load_files(locate(location, revision=revision), adapter))


def load_files(source: Source, adapter: Location | Source | None = None) -> Files:
    """An adapter's own tokenizer, chat template and stop tokens take the place of its base's."""
    files = source.files()
    if adapter is not None:
        return files.under(locate(adapter).files())
    if not peft.is_adapter(source):  # a native adapter has all of its base's files
        return files
    try:
        return peft.find_base(source, peft.read_settings(source)).files().under(files)
    except (OSError, ValueError):
        if not files.has_tokenizer:
            raise
        return files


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
