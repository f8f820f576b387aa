"""How PEFT names and shapes the two factors of one adapter."""

from collections.abc import Collection

import numpy as np

from jaxint4.models.names import HEAD, TABLES, Names, is_stack, kernel_path, path_in, place_of
from jaxint4.models.stages.experts import DOWN, GATE_UP, ROUTER

PREFIX = "base_model.model."


def is_parameter(path: str, names: Names) -> bool:
    """Whether PEFT adapts it through `target_parameters`, since it is no linear module's weight."""
    return is_stack(path) or (path.endswith(ROUTER) and not names.module(path).endswith("proj"))


def target_name(path: str, names: Names) -> str:
    """The name of the module, or of the parameter, once transformers has loaded the model."""
    if is_stack(path):
        return f"{_owner(path, names)}.{place_of(path)[1].removeprefix('experts_')}"
    return _owner(path, names) + ".weight" * is_parameter(path, names)


def factor_names(path: str, names: Names, adapted: Collection[str]) -> list[str]:
    owner = _owner(path, names)
    if is_stack(path):  # each parameter's adapter wraps the module as the one before left it
        index, layer = place_of(path)
        owner += ".base_layer" * (layer == GATE_UP and kernel_path(index, DOWN) in adapted)
    form = "lora_embedding_{}" if _is_lookup(path) else "lora_{}.weight"
    return [f"{PREFIX}{owner}.{form.format(letter)}" for letter in "AB"]


def to_stored(path: str, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns A and B. A stack's are [experts * rank, in] and [out, rank * experts]."""
    if is_stack(path):
        return a.mT.reshape(-1, a.shape[1]), b.transpose(2, 1, 0).reshape(b.shape[2], -1)
    return (a.T, b.T) if path.endswith("kernel") or _is_lookup(path) else (b, a)


def from_stored(path: str, down: np.ndarray, up: np.ndarray, rank: int) -> tuple[np.ndarray, ...]:
    """The inverse of `to_stored`."""
    if is_stack(path):
        return down.reshape(-1, rank, down.shape[1]).mT, up.reshape(len(up), rank, -1).T
    return to_stored(path, down, up)


def _owner(path: str, names: Names) -> str:
    if is_stack(path):
        return names.module(path_in(place_of(path)[0], "experts"))
    return names.module(path).removesuffix(".layer")  # Granite's router is so named in files alone


def _is_lookup(path: str) -> bool:
    return path in TABLES and path != HEAD
