"""The layouts that keep quantized layers among a transformers model's float weights."""

import dataclasses
import functools
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from jax.sharding import Mesh

from jaxint4.checkpoints import dense
from jaxint4.checkpoints.checks import check_finite
from jaxint4.checkpoints.files.source import Source
from jaxint4.checkpoints.files.tensors import Tensors
from jaxint4.checkpoints.foreign import awq, bitsandbytes, compressed, gptq, integers
from jaxint4.checkpoints.foreign.codes import Describe, Export, Layer, Stored
from jaxint4.checkpoints.foreign.settings import Settings
from jaxint4.checkpoints.native.containers import Shapes
from jaxint4.checkpoints.sharded import Piece, read_packed
from jaxint4.core.arrays.lora import base_of, is_lora
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.formats.format import Format
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.models.decoder import Model
from jaxint4.models.names import (
    HEAD,
    TABLES,
    module_name,
    tensor_name,
)

LAYOUTS: dict[str, ModuleType] = {
    "gptq": gptq,
    "awq": awq,
    "compressed-tensors": compressed,
    "bitsandbytes": bitsandbytes,
}
# Where AutoGPTQ, gptqmodel and AutoAWQ keep their settings, as well as or instead of config.json.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def read_settings(source: Source) -> Settings | None:
    """Returns how another tool quantized this checkpoint, if one did."""
    found = source.json("config.json").get("quantization_config")
    values = Settings(found or {}).values
    for name, method in SIDE_FILES.items():
        if source.has(name):
            side = {_OLD_KEYS.get(key, key): value for key, value in source.json(name).items()}
            for key in (*gptq.PER_LAYER, "checkpoint_format", "format"):
                if key in values and values[key] != side.get(key, values[key]):
                    raise ValueError(f"config.json and {name} disagree about {key}.")
            values = {"quant_method": method} | side | values
    if values.get("load_in_4bit"):  # written before transformers named the method
        values = {"quant_method": "bitsandbytes"} | values
    return Settings(values) if values else None


def stored_layers(settings: Settings, shapes: Shapes, tensors: Tensors | None) -> dict[str, Stored]:
    """Returns how each quantized path is stored. Without the tensors, it goes by the settings."""
    describe = reader(settings)
    matrices = [path for path, shape in shapes.items() if len(shape) == 2]
    found = {path: describe(_layer(path, shapes), tensors) for path in matrices}
    return {path: layer for path, layer in found.items() if layer}


def open_weights(
    tensors: Tensors, source: Source, settings: Settings, shapes: Shapes, mesh: Mesh | None = None
) -> dense.Reader:
    """Checks the files' headers against the settings, and returns a reader of paths."""
    stored = stored_layers(settings, shapes, tensors)
    wanted = dense.specs({path: shape for path, shape in shapes.items() if path not in stored})
    notes: dict[str, str] = {}
    for path, layer in stored.items():
        specs = {f"{module_name(path)}.{suffix}": spec for suffix, spec in layer.tensors.items()}
        wanted |= specs
        notes |= dict.fromkeys(specs, f" for {layer.format.bits} bits ({layer.format})")
    # AutoGPTQ gave every quantized layer a bias, of zeros where the model has none.
    spare = {tensor_name(path.replace("kernel", "bias")) for path in stored} - wanted.keys()
    unused = {name for name in spare if name in tensors and not tensors[name].any()}
    dense.check_tensors(tensors, source, wanted, notes, unused)
    dtype = tensors[tensor_name("norm")].dtype

    def read(path: str, fmt: Format | None = None) -> Any:
        if path not in stored:
            return dense.read(tensors, mesh, path, fmt)
        (module, inputs, outputs), layer = _layer(path, shapes), stored[path]
        take = tensors.mapped if mesh else tensors.__getitem__
        unpack = functools.partial(layer.read, {x: take(f"{module}.{x}") for x in layer.tensors})
        if mesh:
            weight = read_packed(unpack, path, (inputs, outputs), layer.format, mesh)
        else:
            weight = unpack(Piece())
        check_finite(f"{module}.scales", weight.scales)
        axes = (int(path in TABLES),)
        return dataclasses.replace(weight, dtype=dtype, weight_shape=shapes[path], in_axes=axes)

    return read


def reader(settings: Settings) -> Describe:
    """Refuses settings that are not supported."""
    return LAYOUTS[settings.choice("quant_method", list(LAYOUTS))].reader(settings)


def _layer(path: str, shapes: Shapes) -> Layer:
    return Layer(module_name(path), *shapes[path][:: -1 if path in TABLES else 1])


def rounds_activations(weight: Any) -> bool:
    return is_quantized(base := base_of(weight)) and base.format.activations is not None


def plan(model: Model, layout: str) -> Export:
    """Returns how the layout holds the model, or raises and names the layouts that would."""
    if any(is_lora(leaf.value) for leaf in named_leaves(model)):
        raise ValueError(
            f"The {layout} layout cannot hold adapters without quantizing the model again. These "
            "hold it as it is: native, peft, dense. Or merge it first."
        )
    try:
        return _plan(model, layout)
    except ValueError as error:
        others = ", ".join(["native", *holders(model), "dense"])
        raise ValueError(
            f"The {layout} layout cannot hold this model without quantizing it again: {error}. "
            f"These hold it as it is: {others}. Or quantize the float model for this layout."
        ) from None


def holders(model: Model) -> Iterable[str]:
    """The layouts that hold the model as it is."""
    for layout in LAYOUTS:
        try:
            _plan(model, layout)
        except ValueError:
            continue
        yield layout


def _plan(model: Model, layout: str) -> Export:
    weights = {leaf.names[0]: leaf.value for leaf in named_leaves(model) if leaf.value.ndim == 2}
    layers = {module_name(path): w for path, w in weights.items() if is_quantized(w)}
    if not layers:
        raise ValueError("none of its layers is quantized")
    if tables := [name for name in TABLES if is_quantized(weights.get(name))]:
        raise ValueError(f"its {tables[0]} is quantized, and it is written for linear layers only")
    if turned := [module for module, weight in layers.items() if weight.in_axes != (0,)]:
        raise ValueError(f"the groups of {turned[0]} lie along its outputs")
    for module, weight in layers.items():
        if weight.format.rotation or weight.smoothing is not None:
            change = "rotates" if weight.format.rotation else "smooths"
            raise ValueError(f"{module} {change} its inputs as it runs, which other tools do not")
        if rounds_activations(weight):
            raise ValueError(
                f"{module} rounds its activations, until with_activations(model, None) stops that"
            )
    kernels = [module_name(path) for path in weights if path not in TABLES]
    floats = [module for module in kernels if module not in layers]
    export = LAYOUTS[layout].plan(layers, [*floats, HEAD], dense.float_type(model))
    bits = {module: layers[module].format.bits if module in layers else 16 for module in kernels}
    return export._replace(cautions=export.cautions + fusion_cautions(layout, bits))


def fusion_cautions(layout: str, bits: dict[str, int]) -> list[str]:
    """Takes the width of each module's weights."""
    odd = [module for module in bits if bits[module] != bits[integers.fused_name(module)]]
    if not odd or layout == "bitsandbytes":
        return []
    return [f"vLLM joins {odd[0]} to {integers.fused_name(odd[0])}, so they need the same format"]
