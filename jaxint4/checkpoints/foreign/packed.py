"""The registry of layouts, and reading and writing a transformers checkpoint that uses one."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxint4.checkpoints import dense
from jaxint4.checkpoints.checks import check_finite
from jaxint4.checkpoints.files.source import Source
from jaxint4.checkpoints.files.tensors import FLOATS, Tensors
from jaxint4.checkpoints.foreign import awq, bitsandbytes, compressed, gptq
from jaxint4.checkpoints.foreign.layout import Export, Matrix, Stored, fused_name, is_symmetric
from jaxint4.checkpoints.foreign.settings import Settings
from jaxint4.checkpoints.native.containers import Shapes
from jaxint4.checkpoints.native.store import DTYPES
from jaxint4.checkpoints.sharded import Piece, read_floats, read_packed
from jaxint4.checkpoints.stacks import Matrices, side_by_side, split_shapes, stored_weights
from jaxint4.checkpoints.weights import prepare
from jaxint4.core.arrays.lora import base_of, is_lora
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.formats.format import Format
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.models.config import Config
from jaxint4.models.decoder import Model, weight_shapes
from jaxint4.models.families import parse_config
from jaxint4.models.files import Files
from jaxint4.models.names import HEAD, TABLES, Names, expert_paths, is_stack

LAYOUTS = {
    "gptq": gptq.LAYOUT,
    "awq": awq.LAYOUT,
    "compressed-tensors": compressed.LAYOUT,
    "bitsandbytes": bitsandbytes.LAYOUT,
}
# Where AutoGPTQ, gptqmodel and AutoAWQ keep their settings, as well as or instead of config.json.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}

# Returns the weight at a path. The format that it will be quantized to decides how it is sharded.
Reader = Callable[[str, Format | None], Any]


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


def open_weights(
    source: Source, files: Files, mesh: Mesh | None = None, abstract: bool = False
) -> tuple[Files, Reader]:
    """Checks a float or quantized checkpoint's headers against its config.

    Returns the model's files and a reader. An `abstract` reader returns only shapes and types,
    which it takes from the config if the weights are not in a local folder.
    """
    describe, tensors, names = None, None, parse_config(files.json("config.json")).names
    if settings := read_settings(source):  # refused, if need be, before the weights are fetched
        describe = LAYOUTS[settings.choice("quant_method", list(LAYOUTS))].reader(settings)
    if not abstract or (not source.hub_id and any(source.folder.glob("*.safetensors"))):
        tensors, files, names = dense.open_tensors(source, files)
    config = files.json("config.json")
    whole = shapes = weight_shapes(parse_config(config))
    has_stacks = tensors and any(is_stack(path) and names.tensor(path) in tensors for path in whole)
    if names.stacks == "split" and not has_stacks:
        shapes = split_shapes(whole)
    stored = dict[str, Stored]()
    if describe:
        matrices = (x for x in shapes if len(shapes[x]) == 2 and _may_be_packed(x, names, tensors))
        stored = {p: x for p in matrices if (x := describe(_matrix(p, shapes, names), tensors))}
        config.pop("quantization_config", None)  # it describes the files, not the loaded model
        files = files.with_json("config.json", config)
    if tensors:
        _check_headers(tensors, source, shapes, stored, names)

    def type_of(name: str) -> np.dtype:
        named = config.get("dtype") or config.get("torch_dtype")
        return (
            tensors.dtype(name) if tensors else jnp.dtype(named if named in DTYPES else "bfloat16")
        )

    # A quantized layer does not record its float type, so it takes the final norm's.
    dtype = type_of(names.tensor("norm"))

    def read_abstract(path: str, _: Format | None) -> Any:
        first = path if path in shapes else expert_paths(path, 0)[0]
        if not (layer := stored.get(first)):
            return jax.ShapeDtypeStruct(whole[path], type_of(names.tensor(first)))
        weight = prepare(path, jax.ShapeDtypeStruct(whole[path], dtype), None, layer.format)
        scales = type_of(f"{names.module(first)}.{layer.scales}") if layer.scales else np.float32
        has_order = layer.act_order and layer.format.group_count(weight.inputs) > 1
        order = jax.ShapeDtypeStruct((*weight.stack_shape, weight.inputs), np.int32)
        scales = weight.scales.update(dtype=scales)
        return dataclasses.replace(weight, scales=scales, order=order if has_order else None)

    if abstract or not tensors:
        return files, read_abstract

    def read(path: str, fmt: Format | None, mesh: Mesh | None = mesh) -> Any:
        def expert(index: int) -> Any:
            return side_by_side(path, [read(x, None, None) for x in expert_paths(path, index)])

        if path not in shapes:
            return Matrices(whole[path][0], expert)
        if path not in stored:
            return read_floats(tensors, names, path, fmt, mesh)
        (module, inputs, outputs), layer = _matrix(path, shapes, names), stored[path]
        take = tensors.mapped if mesh else tensors.__getitem__
        unpack = functools.partial(layer.read, {x: take(f"{module}.{x}") for x in layer.tensors})
        if mesh:
            weight = read_packed(unpack, path, (inputs, outputs), layer.format, mesh)
        else:
            weight = unpack(Piece())
        check_finite(f"{module}.scales", weight.scales)
        axes = (int(not path.endswith("kernel")),)
        return dataclasses.replace(weight, dtype=dtype, weight_shape=shapes[path], in_axes=axes)

    return files, read


def _check_headers(
    tensors: Tensors, source: Source, shapes: Shapes, stored: dict[str, Stored], names: Names
) -> None:
    wanted = dense.specs({path: x for path, x in shapes.items() if path not in stored}, names)
    notes: dict[str, str] = {}
    for path, layer in stored.items():
        specs = {f"{names.module(path)}.{suffix}": spec for suffix, spec in layer.tensors.items()}
        wanted |= specs
        notes |= dict.fromkeys(specs, f" for {layer.format.bits} bits ({layer.format})")
    # AutoGPTQ gave every quantized layer a bias, of zeros where the model has none.
    spare = {f"{names.module(path)}.bias" for path in stored} - wanted.keys()
    unused = {name for name in spare if name in tensors and not tensors[name].any()}
    dense.check_tensors(tensors, source, wanted, notes, unused)


def _may_be_packed(path: str, names: Names, tensors: Tensors | None) -> bool:
    """Tools differ on whether a router or another narrow layer counts, so the files decide."""
    if path.endswith(("kernel", *TABLES)):
        return True
    if tensors is None or path.endswith("bias"):
        return False
    return (name := names.tensor(path)) not in tensors or tensors.type_name(name) not in FLOATS


def _matrix(path: str, shapes: Shapes, names: Names) -> Matrix:
    return Matrix(names.module(path), *shapes[path][:: 1 if path.endswith("kernel") else -1])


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
    names = model.config.names
    if obstacle := why_no_experts(layout, model.config):
        raise ValueError(obstacle)
    weights = {path: weight for path, weight in stored_weights(model) if weight.ndim == 2}
    layers = {names.module(path): w for path, w in weights.items() if is_quantized(w)}
    if not layers:
        raise ValueError("none of its layers is quantized")
    if tables := [name for name in TABLES if is_quantized(weights.get(name))]:
        raise ValueError(f"its {tables[0]} is quantized, and it is written for linear layers only")
    if transposed := [module for module, weight in layers.items() if weight.in_axes != (0,)]:
        raise ValueError(f"the groups of {transposed[0]} lie along its outputs")
    for module, weight in layers.items():
        if weight.format.rotation or weight.smoothing is not None:
            change = "rotates" if weight.format.rotation else "smooths"
            raise ValueError(f"{module} {change} its inputs as it runs, which other tools do not")
        if rounds_activations(weight):
            raise ValueError(
                f"{module} rounds its activations, until with_activations(model, None) stops that"
            )
    kernels = [names.module(path) for path in weights if path not in TABLES]
    floats = [module for module in kernels if module not in layers]
    if model.config.has_experts:
        _check_experts(layout, layers, floats)
    export = LAYOUTS[layout].plan(layers, [*floats, HEAD], dense.float_type(model))
    bits = {module: layers[module].format.bits if module in layers else 16 for module in kernels}
    return export._replace(cautions=export.cautions + fusion_cautions(layout, bits))


def _check_experts(layout: str, layers: dict[str, Any], floats: list[str]) -> None:
    """transformers unpacks all experts by one scheme, and gives wrong weights if they differ."""
    if unpacked := [module for module in floats if ".experts." in module]:
        raise ValueError(f"{unpacked[0]} is float, and other tools need every expert quantized")
    if len({weight.format for weight in layers.values()}) > 1:
        raise ValueError("other tools need one format throughout a model with experts")
    if layout == "compressed-tensors" and not is_symmetric(layers.values()):
        raise ValueError("other tools take its experts only if they are symmetric")


def why_no_experts(layout: str, config: Config) -> str | None:
    """These layouts hold linear modules, so each expert's matrices must be such modules."""
    if config.has_experts and layout == "bitsandbytes":
        return "transformers loads no experts through bitsandbytes"
    if config.has_experts and config.names.stacks != "split":
        return f"a {config.family} model's files hold each layer's experts as one tensor"
    return None


def fusion_cautions(layout: str, bits: dict[str, int]) -> list[str]:
    """Warns of layers that vLLM fuses but whose `bits`, given by module, differ."""
    odd = [module for module in bits if bits[module] != bits[fused_name(module)]]
    if not odd or layout == "bitsandbytes":
        return []
    return [f"vLLM joins {odd[0]} to {fused_name(odd[0])}, so they need the same format"]
