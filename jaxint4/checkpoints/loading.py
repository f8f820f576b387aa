"""`load`, which detects a checkpoint's layout from its files."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxint4.checkpoints import adapter as adapters
from jaxint4.checkpoints import card
from jaxint4.checkpoints.checks import is_valid_weight
from jaxint4.checkpoints.files import tensors
from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.foreign import packed, peft
from jaxint4.checkpoints.native import store as native
from jaxint4.checkpoints.native.containers import Shapes, check_shapes, in_containers
from jaxint4.checkpoints.native.store import DTYPES
from jaxint4.checkpoints.weights import convert, prepare
from jaxint4.core.checks import Location
from jaxint4.core.formats.format import Format
from jaxint4.core.paths import Patterns, select
from jaxint4.core.progress import Progress
from jaxint4.core.trees.meshes import check_mesh, place_weight, shard, warn_of_copies
from jaxint4.core.trees.quantizing import quantize
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.models.decoder import Model, build_model, weight_shapes
from jaxint4.models.families import parse_config
from jaxint4.models.files import RESCALED, Files
from jaxint4.models.names import TABLES

_METADATA = native.MANIFEST, tensors.INDEX, *card.NAMES  # fetched before any weights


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
    progress: Progress | None = None,
) -> Any:
    """Returns the model, or the plain tree, in a folder or a hub repository.

    Args:
        location: A folder, or a hub id such as "HuggingFaceTB/SmolLM2-135M-Instruct".
        dtype: The type of activations and float weights; a 16-bit embedding or head is never
            widened. By default weights keep their type, and activations share it, except on a
            CPU, where they are float32.
        format: Quantize each linear layer as it is read.
        mesh: Shard the weights over its axes "data" and "model"; see `make_mesh`.
        revision: For a hub id: a branch, a tag or a commit.
        adapter: A folder from `finetune`, `save_adapter` or PEFT, to put on this base. Given as
            the location instead, it finds its own base.
        skip: Globs for layers to leave unquantized, such as "layers/0" or "down_proj".
        head_format: Quantize the embedding and the output head too, as with `Format("int8")`.
        like: For a plain tree: a template with the same paths and shapes, whose container classes
            the result gets. It may be float and abstract, as from `nnx.eval_shape`.
        progress: Called with the count of weights read so far, and their total.
    """
    for fmt in (format, head_format):
        if not isinstance(fmt, Format | None):
            raise TypeError(f"A format is a jaxint4.Format, such as jaxint4.INT4; got {fmt!r}.")
    if skip and not format:
        raise ValueError("skip names layers to leave unquantized, so it needs a format.")
    dtype, mesh = float_type(dtype), None if mesh is None else check_mesh(mesh)
    source = locate(location, _METADATA, revision)
    manifest = native.find_manifest(source)
    if adapter is not None or is_adapter(source):
        if skip or head_format or like is not None:
            raise ValueError("An adapter needs its base as it was: no skip, head_format or like.")
        folder = source if adapter is None else locate(adapter, [native.MANIFEST])
        base = None if adapter is None else source
        return _load_adapted(folder, base, dtype, format, mesh, progress)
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


def load_abstract(source: Source) -> Any:
    """Returns what `load` would, with a `jax.ShapeDtypeStruct` for each array.

    A config.json is enough. Only an adapter has weights read, to check that it fits its base.
    """
    if is_adapter(source):
        return load(source.hub_id or source, revision=source.revision)
    if (manifest := native.find_manifest(source)) and manifest.kind == "tree":
        return native.read_abstract(source, manifest)
    return _load_model(source, abstract=True)


def _load_model(
    source: Source,
    dtype: np.dtype | None = None,
    fmt: Format | None = None,
    mesh: Mesh | None = None,
    skip: Patterns = (),
    head_format: Format | None = None,
    progress: Progress | None = None,
    abstract: bool = False,
) -> Model:
    files, manifest = source.files(), native.find_manifest(source)
    if files.text("config.json") is None:
        raise FileNotFoundError(f"{source} is not a checkpoint: it has no config.json.")
    shapes = weight_shapes(parse_config(files.json("config.json")))
    # A bad config or `skip` is refused here, before any weight is downloaded.
    formats = choose_formats(shapes, fmt, skip, head_format)
    if manifest:
        # Progress follows the slower part: quantizing if there is any, and else reading.
        read = _open_native(source, manifest, shapes, mesh, None if fmt else progress, abstract)
        progress = progress if fmt else None
    else:
        files, read = packed.open_weights(source, files, mesh, abstract)
    # Our model card names the method. Without a card, the awq layout implies the awq method.
    own_card, foreign = card.read(source.folder), None if manifest else packed.read_settings(source)
    if own_card.is_rescaled if own_card else foreign and foreign.get("quant_method") == "awq":
        files = files.with_config(**{RESCALED: True})

    config, weights = parse_config(files.json("config.json")), {}
    shapes = weight_shapes(config)  # the files may have shown that the head is untied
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


def load_base(
    source: Source, fmt: Format | None, mesh: Mesh | None = None, progress: Progress | None = None
) -> Model:
    """Returns a model to put adapters on, quantized to `fmt` unless it is quantized already."""
    source.fetch(_METADATA)
    if is_adapter(source):
        raise ValueError(f"{source} holds an adapter, not a base. Merge it first.")
    fmt = None if adapters.is_rounded(source) else fmt
    model = load(source, format=fmt, mesh=mesh, progress=progress)
    if not isinstance(model, Model):
        raise ValueError(f"{source} holds a plain tree, not a language model.")
    return model


def _load_adapted(
    folder: Source,
    base: Source | None,
    dtype: np.dtype | None,
    fmt: Format | None,
    mesh: Mesh | None,
    progress: Progress | None,
) -> Model:
    """Loads a native or PEFT adapter onto its base. If it records a base, any other is refused."""
    if settings := peft.read_settings(folder) if peft.is_adapter(folder) else None:
        base = locate(base or peft.find_base(folder, settings), _METADATA)
        manifest = native.find_manifest(base)
        if (manifest and manifest.kind != "model") or (base != folder and peft.is_adapter(base)):
            raise ValueError(f"{base} holds an adapter or a plain tree, not a base.")
        recorded = peft.recorded_base(folder)
    else:
        weights, recorded = adapters.read(folder)
        base = base or recorded.find(folder)

    if recorded and not (settings and recorded.has_files_of(base)):
        model = load_base(base, fmt or recorded.format, mesh, progress)
        recorded.check(model, base)
        if dtype is not None:  # cast last, since casting before quantizing gives other codes
            model = convert(model, dtype, {})
    else:
        model = _load_model(base, dtype, fmt, mesh, progress=progress)
    if settings:
        if not recorded:
            peft.check_not_rescaled(folder, settings, base, model)
        weights = peft.read(folder, settings, model)
    model = dataclasses.replace(model, files=model.files.under(folder.files()))
    return adapters.attach(model, weights)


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
    """Returns the config and tokenizer files. An adapter's own override those of its base."""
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
    """Returns the format for each matrix that is not skipped."""
    # A tied head has no path of its own, but `skip` may still name it.
    skipped = select(dict.fromkeys([*shapes, *TABLES]), skip)
    kernels = {path for path in shapes if path.endswith("kernel")} - skipped
    if not kernels:
        raise ValueError(f"There is nothing to quantize: skip={skip!r} matches every layer.")
    return dict.fromkeys(kernels, fmt) | dict.fromkeys(set(TABLES) - skipped, head_format)


def _open_native(
    source: Source,
    manifest: native.Manifest,
    shapes: Shapes,
    mesh: Mesh | None,
    progress: Progress | None,
    abstract: bool,
) -> packed.Reader:
    weights = native.read_abstract(source, manifest)
    if not isinstance(weights, dict) or not all(map(is_valid_weight, weights.values())):
        raise ValueError(f"{source} is damaged: its {native.MANIFEST} does not describe a model.")
    check_shapes({str(path): x.shape for path, x in weights.items()}, shapes, "config.json")
    if not abstract:
        weights = native.read_tree(source, manifest, mesh, progress)
    return lambda path, _: weights.pop(path)
