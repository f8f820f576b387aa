"""What the layouts of integer grids have in common when they are written."""

import math
from collections.abc import Iterable, Mapping

from jaxint4.checkpoints.foreign.codes import Grid
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.models.names import JOINED_BY_SERVERS

Layers = Mapping[str, QuantizedArray]

SERVED_GROUPS = (128, 64, 32)  # by vLLM's Marlin kernel, as is one scale per channel


def check_grids(layers: Layers, grids: tuple[str, ...], *, ordered: bool = False) -> None:
    for module, weight in layers.items():
        if weight.format.grid not in grids:
            raise ValueError(f"{module} is {weight.format.grid}, and it takes {' or '.join(grids)}")
        if weight.order is not None and not ordered:
            raise ValueError(f"{module} has its inputs in another order (act-order)")


def check_multiple(layers: Layers, side: str, multiple: int) -> None:
    for module, weight in layers.items():
        if (count := getattr(weight, side)) % multiple:
            raise ValueError(f"{module} has {count} {side}, and it needs a multiple of {multiple}")


def shared_group(layers: Layers, least: int = 1) -> int:
    """The largest group, up to 128, that divides each layer's inputs and lies within its groups.

    Repeating a scale for each part of its group changes no weight.
    """
    size = SERVED_GROUPS[0]
    for module, weight in layers.items():
        size = math.gcd(size, weight.inputs, weight.format.group_length(weight.inputs))
        if size < least:
            raise ValueError(
                f"{module} has {weight.inputs} inputs ({weight.format}), and it needs whole "
                f"groups of a multiple of {least}"
            )
    return size


def is_per_channel(layers: Layers) -> bool:
    return all(weight.format.group_size is None for weight in layers.values())


def is_symmetric(weights: Iterable[QuantizedArray]) -> bool:
    """By value, since a symmetric model that passed through AWQ's layout has zero points."""
    return all(w.zeros is None or (Grid.of(w).zeros == w.format.midpoint).all() for w in weights)


def fused_name(module: str) -> str:
    """Layers that vLLM joins into one matrix give the same name."""
    parent, _, name = module.rpartition(".")
    return f"{parent}.{JOINED_BY_SERVERS.get(name, name)}"


def group_cautions(sizes: Iterable[int | None]) -> list[str]:
    odd = {size for size in sizes if size not in (None, *SERVED_GROUPS)}
    return [f"vLLM's fast kernel needs groups of 32 or more, and these have {size}" for size in odd]
