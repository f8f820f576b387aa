"""compressed-tensors' "pack-quantized" layout: [outputs, inputs], with a scheme for each target."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxint4.checkpoints.files.tensors import FLOATS, Spec, Tensors
from jaxint4.checkpoints.foreign import codes, layout
from jaxint4.checkpoints.foreign.codes import GroupScales
from jaxint4.checkpoints.foreign.layout import WORDS, Export, Layout, Matrix, Stored
from jaxint4.checkpoints.foreign.settings import Settings
from jaxint4.checkpoints.sharded import Piece
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import Format
from jaxint4.models.names import EMBEDDING

_PACKING = "pack-quantized"
_READ = "format", "config_groups", "ignore", "quantization_status", "sparsity_config"
_SCHEME = "num_bits", "type", "symmetric", "strategy", "group_size", "actorder"
_IGNORED = "observer", "observer_kwargs", "scale_dtype", "zp_dtype"


def reader(settings: Settings) -> layout.Describe:
    settings.refuse_others([*_READ, "quant_method", "version", "global_compression_ratio"])
    settings.choice("quantization_status", ("compressed", "frozen"), "compressed")
    settings.part("sparsity_config").choice("format", ["dense"], "dense")
    packing = settings.choice("format", (_PACKING, "mixed-precision"))
    groups, ignored = settings.part("config_groups"), set(settings.names("ignore"))
    schemes: dict[str, tuple[Format, bool]] = {}
    for group in map(groups.part, groups.values):
        group.refuse_others(["targets", "weights", "format"])
        group.choice("format", [_PACKING], packing)
        schemes |= dict.fromkeys(group.names("targets"), _scheme(group.part("weights")))
    patterns = sorted(target for target in {*schemes, *ignored} if target.startswith("re:"))

    def describe(layer: Matrix, tensors: Tensors | None) -> Stored | None:
        module = layer.module
        kind = "Embedding" if EMBEDDING in module else "Linear"
        # The most specific target wins: a name, then a pattern, then a class.
        targets = [module, *(x for x in patterns if settings.matches(x[3:], module)), kind]
        found = [schemes[target] for target in targets if target in schemes]
        return _stored(layer, *found[0]) if found and ignored.isdisjoint(targets) else None

    return describe


def _scheme(weights: Settings) -> tuple[Format, bool]:
    """Returns a config group's format, and whether it has act-order."""
    weights.refuse_others([*_SCHEME, *_IGNORED])
    weights.choice("type", ["int"], "int")
    grid: Any = f"int{weights.choice('num_bits', (4, 8), 8)}"
    size = weights.group_size(-1)
    strategy = "group" if size else "channel"
    weights.choice("strategy", [strategy], strategy if weights.get("group_size") else "tensor")
    order = weights.choice("actorder", (False, True, "group", "dynamic", "weight", "static"), False)
    fmt = Format(grid, size, weights.flag("symmetric", True))
    return fmt, order in (True, "group", "dynamic")


def _stored(layer: Matrix, fmt: Format, act_order: bool) -> Stored:
    module, inputs, outputs = layer
    groups, per_word = fmt.group_count(inputs), 32 // fmt.bits
    tensors: dict[str, Spec] = {
        "weight_packed": ((outputs, -(-inputs // per_word)), WORDS),
        "weight_scale": ((outputs, groups), FLOATS),
        "weight_shape": ((2,), ("I64", "I32")),
    }
    if not fmt.symmetric:
        tensors["weight_zero_point"] = (-(-outputs // per_word), groups), WORDS
    if act_order:
        tensors["weight_g_idx"] = (inputs,), ("I32", "I64")

    def read(found: dict[str, np.ndarray], piece: Piece) -> QuantizedArray:
        if (shape := found["weight_shape"].tolist()) != [outputs, inputs]:
            raise ValueError(
                f"{module}.weight_shape is {shape}, but config.json implies {[outputs, inputs]}."
            )
        order = codes.order_of(found.get("weight_g_idx"), fmt, f"{module}.weight_g_idx")
        parts = found["weight_packed"], found["weight_scale"], found.get("weight_zero_point")
        piece = piece.given(order)
        cut = (None if part is None else piece.of(part, 1) for part in parts)
        return _unpack(*cut, order, fmt, inputs // piece.inputs[1])

    return Stored(fmt, tensors, read, "weight_scale", act_order)


@functools.partial(jax.jit, static_argnames=("fmt", "inputs"))
def _unpack(
    words: Array, scales: Array, zeros: Array | None, order: Array | None, fmt: Format, inputs: int
) -> QuantizedArray:
    shifts = codes.in_sequence(fmt.bits)
    zeros = None if zeros is None else codes.split(zeros, 0, shifts)[: len(scales)].T
    values = codes.from_outputs_first(words, shifts)[:, :inputs]
    return codes.assemble(values, scales.T, zeros, fmt, order)


def plan(layers: layout.Layers, floats: list[str], dtype: np.dtype) -> Export:
    layout.check_grids(layers, LAYOUT.grids)  # its loader no longer takes act-order
    layout.check_scales_fit(layers, dtype)
    is_uniform = len({weight.format for weight in layers.values()}) == 1
    alike: dict[tuple[str, str], dict[str, QuantizedArray]] = {}
    for module, weight in layers.items():
        key = "" if is_uniform else layout.fused_name(module), weight.format.grid
        alike.setdefault(key, {})[module] = weight
    formats: dict[str, Format] = {}
    for (_, grid), some in alike.items():
        size = None if layout.is_per_channel(some) else layout.shared_group(some)
        formats |= dict.fromkeys(some, Format(grid, size, layout.is_symmetric(some.values())))  # type: ignore[arg-type]

    distinct = list(dict.fromkeys(formats.values()))
    config_groups = {
        f"group_{number}": {
            "targets": [m for m in formats if formats[m] == fmt] if distinct[1:] else ["Linear"],
            "weights": {
                "num_bits": fmt.bits,
                "type": "int",
                "symmetric": fmt.symmetric,
                "strategy": "group" if fmt.group_size else "channel",
                "group_size": fmt.group_size,
            },
        }
        for number, fmt in enumerate(distinct)
    }
    settings = {
        "quant_method": "compressed-tensors",
        "format": _PACKING,
        "quantization_status": "compressed",
        "ignore": floats,
        "config_groups": config_groups,
    }

    def tensors(module: str) -> dict[str, Any]:
        weight, fmt = layers[module], formats[module]
        groups = GroupScales.of(weight).regrouped(fmt.group_size)
        words, zeros = _pack(weight, groups.zeros)
        scales = groups.scales.astype(dtype)
        if (scales != groups.scales).any():  # a loader may round them, but the file need not
            scales = groups.scales
        return {
            "weight_packed": words,
            "weight_scale": scales.T,
            "weight_shape": np.array([weight.outputs, weight.inputs], np.int64),
        } | ({} if fmt.symmetric else {"weight_zero_point": zeros})

    return Export(settings, tensors, layout.group_cautions(fmt.group_size for fmt in distinct))


@jax.jit
def _pack(weight: QuantizedArray, zeros: Array) -> tuple[Array, Array]:
    shifts = codes.in_sequence(weight.format.bits)
    return codes.to_outputs_first(weight, shifts), codes.join(zeros.T, 0, shifts)


LAYOUT = Layout(reader, plan, ("int4", "int8"), (None, *layout.SERVED_GROUPS), (1, 1), ("int4",))
