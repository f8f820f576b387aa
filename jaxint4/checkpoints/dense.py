"""The float layout that transformers reads and writes."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxint4.checkpoints.files.shards import write_tensors
from jaxint4.checkpoints.files.source import Source
from jaxint4.checkpoints.files.tensors import FLOATS, Spec, Tensors
from jaxint4.checkpoints.stacks import stored_weights
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.paths import list_names
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.core.trees.quantizing import dequantize
from jaxint4.models.decoder import Model
from jaxint4.models.families import parse_config
from jaxint4.models.files import Files
from jaxint4.models.names import EMBEDDING, HEAD, TABLES, Names

# Where a multimodal checkpoint keeps its text model, and that model's head.
_NESTED = {"model.language_model.": HEAD, "language_model.model.": f"language_model.{HEAD}"}
_EXTRA_LAYERS = {"num_nextn_predict_layers", "mtp_num_hidden_layers"}  # which are never loaded


def open_tensors(source: Source, files: Files) -> tuple[Tensors, Files, Names]:
    """Opens the tensors, and corrects `tie_word_embeddings` in the config if they contradict it.

    As in transformers, tied embeddings may have either name, and are untied if the two differ.
    """
    tensors, config = Tensors(source), parse_config(files.json("config.json"))
    names = text_model_of(tensors, config.names, source)
    head, embedding = map(names.tensor, (HEAD, EMBEDDING))
    stored = [name for name in tensors.shapes() if name.startswith(f"{names.head}.")]
    if not (stored and config.tied):
        return tensors, files, names
    if stored == [head] and embedding not in tensors:
        tensors.rename(head, embedding)
    elif stored == [head] and np.array_equal(tensors.mapped(head), tensors.mapped(embedding)):
        tensors.forget(head)
    else:
        warnings.warn(
            f"{source} ties the head to the embedding in config.json, but stores a head of its "
            "own. That head is used, as in transformers.",
            stacklevel=2,
        )
        files = files.with_config(tie_word_embeddings=False)
    return tensors, files, names


def text_model_of(tensors: Tensors, names: Names, source: Source, lead: str = "") -> Names:
    """Returns the names that these files use, and forgets the tensors that text does not need.

    Args:
        lead: What every tensor's name starts with.
    """
    found = [name.removeprefix(lead) for name in tensors.shapes()]
    for prefix, head in _NESTED.items():
        if any(name.startswith(prefix) for name in found):
            names = dataclasses.replace(names, prefix=prefix, head=head)
    others = [f"(?!{re.escape(names.prefix)}|{re.escape(names.head)})"] * (names.prefix in _NESTED)
    patterns = list(map(re.compile, (*others, *names.unused)))
    if unused := [name for name in found if any(pattern.match(name) for pattern in patterns)]:
        for name in unused:
            tensors.forget(lead + name if lead + name in tensors else name)
        parts = (re.match(r".*?(?:layers\.\d+|$)", name)[0] for name in unused)  # type: ignore[index]
        parts = (
            x if names.prefix + "layers" in x else x.removeprefix("model.").split(".")[0]
            for x in parts
        )
        warnings.warn(
            f"Only the text model of {source} is loaded. It has no use for the tensors in "
            f"{list_names(dict.fromkeys(parts))}, so a save leaves them out.",
            stacklevel=2,
        )
    return names


def specs(shapes: Mapping[str, tuple[int, ...]], names: Names) -> dict[str, Spec]:
    return {names.tensor(path): (names.stored_shape(path, x), FLOATS) for path, x in shapes.items()}


def check_tensors(
    tensors: Tensors,
    source: Source,
    wanted: Mapping[str, Spec],
    reasons: Mapping[str, str] | None = None,
    unused: Collection[str] = (),
    config: str = "config.json",
) -> None:
    """Refuses files whose headers differ from what is wanted.

    Args:
        reasons: For an error message: the settings that each tensor's shape follows from.
        unused: Further tensors that the files may hold.
    """
    found = tensors.shapes()
    # Older files also hold the rotary frequencies.
    extra = found.keys() - wanted.keys() - set(unused)
    extra = {name for name in extra if not name.endswith("rotary_emb.inv_freq")}
    if missing := [name for name in wanted if name not in found]:
        instead = f" It has instead: {list_names(sorted(extra))}." if extra else ""
        raise ValueError(
            f"{source} lacks weights that its config needs: {list_names(missing)}.{instead}"
        )
    for name, (shape, types) in wanted.items():
        if found[name] != shape:
            reason = (reasons or {}).get(name, "")
            raise ValueError(
                f"{name} has shape {found[name]}, but {config} implies {shape}{reason}."
            )
        if (kind := tensors.type_name(name)) not in types:
            raise ValueError(f"{name} has type {kind}, but must be {' or '.join(types)}.")
    if extra:
        raise ValueError(
            f"{source} has weights that its config lacks: {list_names(sorted(extra))}."
        )


def float_type(model: Model) -> np.dtype:
    """Returns the narrowest type that holds all of a model's matrices."""
    matrices = (x for x in named_leaves(model) if x.names[0].endswith(("kernel", *TABLES)))
    return jnp.result_type(*{x.value.dtype for x in matrices})


def write(
    model: Model,
    folder: Path,
    quantization: dict[str, Any] | None = None,
    packed: Callable[[str], dict[str, Any]] | None = None,
) -> None:
    """Writes the weights, each dequantized to the type that it had.

    Args:
        quantization: For config.json, if the quantized layers are to stay packed.
        packed: Returns the tensors of such a layer, given its module's name.
    """

    names = model.config.names

    def tensors() -> Iterator[tuple[str, Any]]:
        for path, weight in stored_weights(model):
            if packed and is_quantized(weight):
                module = names.module(path)
                yield from ((f"{module}.{name}", part) for name, part in packed(module).items())
            else:
                value = dequantize(weight)
                yield names.tensor(path), value.mT if names.is_transposed(path) else value

    write_tensors(folder, ((name, np.asarray(value)) for name, value in tensors()))
    settings = model.files.json("config.json")
    settings |= dict.fromkeys({"dtype"} | settings.keys() & {"torch_dtype"}, float_type(model).name)
    settings |= dict.fromkeys(settings.keys() & _EXTRA_LAYERS, 0)
    settings |= {"quantization_config": quantization} if quantization else {}
    model.files.with_json("config.json", settings).write(folder)
