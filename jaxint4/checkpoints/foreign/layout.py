"""What a layout's module must provide, and the checks that their writers share."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxint4.checkpoints.files.tensors import Spec, Tensors
from jaxint4.checkpoints.foreign.codes import GroupScales
from jaxint4.checkpoints.foreign.settings import Settings
from jaxint4.checkpoints.sharded import Piece
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import Format
from jaxint4.models.names import JOINED_BY_SERVERS

WORDS = ("I32",)  # the type of packed codes in a file
SERVED_GROUPS = (128, 64, 32)  # what vLLM's Marlin kernel takes, besides one scale per channel

Layers = Mapping[str, QuantizedArray]


class Matrix(NamedTuple):
    """A matrix that a checkpoint's config asks for, by transformers' name for its module."""

    module: str
    inputs: int
    outputs: int


class Stored(NamedTuple):
    """How one quantized layer is stored.

    Attributes:
        tensors: By the suffix after the module's name.
        read: Builds the weight [inputs, outputs], or a piece of it, from those tensors.
        scales: The tensor whose type the scales keep. Without one, they are float32.
    """

    format: Format
    tensors: dict[str, Spec]
    read: Callable[[dict[str, np.ndarray], Piece], QuantizedArray]
    scales: str | None = None
    act_order: bool = False


# Returns how a layer is stored, or None if it is float. Without tensors, only the settings count.
Describe = Callable[[Matrix, Tensors | None], Stored | None]


class Export(NamedTuple):
    """How a model will be written.

    Attributes:
        settings: The `quantization_config`.
        tensors: Returns a module's tensors, by the suffix after its name.
        cautions: Why a server that reads this layout would refuse this model.
    """

    settings: dict[str, Any]
    tensors: Callable[[str], dict[str, Any]]
    cautions: list[str]


class Layout(NamedTuple):
    """Another tool's file format for quantized layers, and the formats that vLLM serves from it.

    Attributes:
        reader: Takes the `quantization_config`, and refuses unsupported settings.
        plan: Takes the quantized layers, the names of the float ones, and their type.
        group_sizes: Largest first. None is one scale per channel.
        multiples: What a layer's counts of inputs and outputs must be multiples of.
        asymmetric: The grids that may have zero points.
        levels: Its own lookup table for each grid, if the grids are not integers.
    """

    reader: Callable[[Settings], Describe]
    plan: Callable[[Layers, list[str], np.dtype], Export]
    grids: tuple[str, ...]
    group_sizes: tuple[int | None, ...]
    multiples: tuple[int, int]
    asymmetric: tuple[str, ...] = ()
    levels: Mapping[str, Any] | None = None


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


def check_scales_fit(layers: Layers, dtype: DTypeLike) -> None:
    """Refuses scales that would overflow or underflow this type, unless they are negligible."""
    limits = jnp.finfo(dtype)
    for module, weight in layers.items():
        sizes = np.abs(GroupScales.of(weight).scales)
        underflows = 1e-30 < sizes.mean() < 128 * float(limits.smallest_subnormal)
        if underflows or sizes.max() > limits.max:
            raise ValueError(f"the scales of {module} lie outside {limits.dtype}'s range")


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
    """Compares values, since AWQ's layout stores zero points even for symmetric weights."""
    offset = (w for w in weights if w.zeros is not None)
    return all((GroupScales.of(w).zeros == w.format.midpoint).all() for w in offset)


def fused_name(module: str) -> str:
    """Returns the same name for layers that vLLM fuses into one matrix."""
    parent, _, name = module.rpartition(".")
    return f"{parent}.{JOINED_BY_SERVERS.get(name, name)}"


def group_cautions(sizes: Iterable[int | None]) -> list[str]:
    odd = {size for size in sizes if size not in (None, *SERVED_GROUPS)}
    return [f"vLLM's fast kernel needs groups of 32 or more, and these have {size}" for size in odd]
