"""The float layout that transformers reads and writes."""

from collections.abc import Callable, Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxint4.checkpoints.source import Source
from jaxint4.checkpoints.tensors import Tensors, write_tensors
from jaxint4.core.paths import list_names
from jaxint4.core.trees import dequantize, named_leaves
from jaxint4.models.decoder import Model

_FLOATS = ("F32", "BF16", "F16")
_MLP = ("gate_proj", "up_proj", "down_proj")


def tensor_name(path: str) -> str:
    """Returns transformers' name for a weight.

    Example:
        >>> tensor_name("layers/3/q_proj/kernel")
        'model.layers.3.self_attn.q_proj.weight'
    """
    if not path.startswith("layers/"):
        return "lm_head.weight" if path == "lm_head" else f"model.{path}.weight"
    _, index, module, *leaf = path.split("/")
    parent = "mlp." if module in _MLP else "" if module.endswith("layernorm") else "self_attn."
    return f"model.layers.{index}.{parent}{module}.{'bias' if leaf == ['bias'] else 'weight'}"


def open_weights(source: Source, shapes: dict[str, tuple[int, ...]]) -> Callable[[str], np.ndarray]:
    """Checks the files against the shape wanted at each path, and returns a reader of paths."""
    tensors = Tensors(source)
    found = tensors.shapes()
    wanted = {
        tensor_name(path): shape[::-1] if path.endswith("kernel") else shape
        for path, shape in shapes.items()
    }
    if missing := [name for name in wanted if name not in found]:
        raise ValueError(f"{source} lacks weights that its config needs: {list_names(missing)}.")
    for name, shape in wanted.items():
        if found[name] != shape:
            raise ValueError(f"{name} has shape {found[name]}, but config.json implies {shape}.")
        if (kind := tensors.type_name(name)) not in _FLOATS:
            raise ValueError(f"{name} has type {kind}; a float model holds {', '.join(_FLOATS)}.")

    # Older files also hold the rotary frequencies, or a second copy of a tied head.
    extra = {name for name in found.keys() - wanted if not name.endswith("rotary_emb.inv_freq")}
    if (head := tensor_name("lm_head")) in extra:
        if not np.array_equal(tensors[head], tensors[tensor_name("embed_tokens")]):
            raise ValueError(f"config.json ties {head} to the embedding, but the two differ.")
        extra.remove(head)
    if extra:
        raise ValueError(
            f"{source} has weights that its config lacks: {list_names(sorted(extra))}."
        )

    def read(path: str) -> np.ndarray:
        tensor = tensors[tensor_name(path)]
        return tensor.T if path.endswith("kernel") else tensor

    return read


def write(model: Model, folder: Path) -> None:
    """Writes the weights, each dequantized to the type that it had."""
    if not isinstance(model, Model):
        raise TypeError("The dense layout holds a loaded model. Save other trees as 'native'.")
    leaves = named_leaves(model)
    dtype = jnp.result_type(*{leaf.value.dtype for leaf in leaves if leaf.value.ndim == 2})

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for leaf in leaves:
            value, path = dequantize(leaf.value), leaf.names[0]
            yield tensor_name(path), np.asarray(value.T if path.endswith("kernel") else value)

    write_tensors(folder, tensors())
    settings = model.files.json("config.json")
    types = dict.fromkeys({"dtype"} | settings.keys() & {"torch_dtype"}, dtype.name)
    model.files.with_json("config.json", settings | types).write(folder)
