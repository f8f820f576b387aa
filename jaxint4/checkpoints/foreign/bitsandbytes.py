"""bitsandbytes: the matrix [outputs, inputs] flattened to nibbles, with a scale for each block."""

import functools
import json
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxint4.checkpoints.checks import check_finite
from jaxint4.checkpoints.files.tensors import FLOATS, Spec, Tensors
from jaxint4.checkpoints.foreign import codes, layout
from jaxint4.checkpoints.foreign.codes import GroupScales
from jaxint4.checkpoints.foreign.layout import Export, Layout, Matrix, Stored
from jaxint4.checkpoints.foreign.settings import Settings
from jaxint4.checkpoints.sharded import Piece
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import NF4, Format
from jaxint4.models.files import parse_json
from jaxint4.models.names import HEAD, is_linear

BLOCKS = tuple(2**power for power in range(12, 4, -1))
_USUAL_BLOCK = 64  # older releases take none smaller
# Its kernels have these built in. Its FP4 is not E2M1: the smallest level is 1/192, not 1/12.
_FP4 = np.float32([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / np.float32(12)
LEVELS = {"nf4": NF4.levels, "fp4": (*_FP4.tolist(), *(0 - _FP4).tolist())}

_SHIFTS = codes.in_sequence(4)
_STORAGE = {"uint8": "U8", "bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_KNOWN = """
    quant_method load_in_4bit _load_in_4bit bnb_4bit_quant_type bnb_4bit_use_double_quant
    bnb_4bit_quant_storage bnb_4bit_compute_dtype llm_int8_skip_modules llm_int8_threshold
    llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
""".split()  # noqa: SIM905
_STATE = "quant_type blocksize dtype shape nested_blocksize nested_dtype nested_offset".split()  # noqa: SIM905
_LONGEST_STATE = 1 << 16


def reader(settings: Settings) -> layout.Describe:
    settings.refuse_others(_KNOWN)
    settings.choice("load_in_4bit", [True], settings.get("_load_in_4bit"))
    grid = settings.choice("bnb_4bit_quant_type", list(LEVELS), "fp4")
    storage = settings.choice("bnb_4bit_quant_storage", list(_STORAGE), "uint8")
    nested = settings.flag("bnb_4bit_use_double_quant")
    is_skipped = settings.skip_list("llm_int8_skip_modules")

    def describe(layer: Matrix, tensors: Tensors | None) -> Stored | None:
        module = layer.module
        is_packed = bool(tensors and f"{module}.weight.absmax" in tensors)
        if not is_linear(module) and not (module == HEAD and is_packed):
            return None
        if is_skipped(module, is_packed):
            return None
        return _stored(layer, tensors, grid, storage, nested)

    return describe


def _stored(
    layer: Matrix, tensors: Tensors | None, grid: Any, storage: str, nested: bool
) -> Stored:
    (module, inputs, outputs), suffix = layer, _state_name(grid)
    usual = Settings({"blocksize": _USUAL_BLOCK})
    state = _read_state(layer, tensors, grid, nested) if tensors else usual
    offset = np.float32(state.number("nested_offset", 0))
    block = state.choice("blocksize", BLOCKS)
    outer = state.choice("nested_blocksize", BLOCKS, 256)
    blocks, size = -(-inputs * outputs // block), -(-inputs * outputs // 2)
    specs: dict[str, Spec] = {
        "weight": ((size // np.dtype(storage).itemsize, 1), (_STORAGE[storage],)),
        "weight.absmax": ((blocks,), ("U8",) if nested else FLOATS),
        "weight.quant_map": ((16,), FLOATS),
        suffix: ((math.prod(tensors.shape(f"{module}.{suffix}")) if tensors else 0,), ("U8",)),
    }
    if nested:
        specs["weight.nested_absmax"] = (-(-blocks // outer),), FLOATS
        specs["weight.nested_quant_map"] = (256,), FLOATS
    group = math.gcd(block, inputs)  # a block that spans rows becomes several groups

    def read(found: dict[str, np.ndarray], piece: Piece) -> QuantizedArray:
        scales = found["weight.absmax"]
        if nested:
            tops = np.repeat(np.float32(found["weight.nested_absmax"]), outer)[:blocks]
            scales = np.float32(found["weight.nested_quant_map"])[scales] * tops + offset
        if block > group:
            scales = np.repeat(scales, block // group)[: outputs * inputs // group]
        words = _rows_of_words(found["weight"].view(np.uint8).ravel(), inputs, outputs)
        check_finite(f"{module}.weight.quant_map", levels := found["weight.quant_map"])
        parts = (piece.of(part, 1) for part in (words, scales.reshape(outputs, -1)))
        fmt = Format(grid, group, table=tuple(levels.tolist()))
        return _unpack(*parts, fmt, inputs // piece.inputs[1])

    return Stored(Format(grid, group, table=LEVELS[grid]), specs, read)


def _read_state(layer: Matrix, tensors: Tensors, grid: str, nested: bool) -> Settings:
    if (name := f"{layer.module}.{_state_name(grid)}") not in tensors:
        raise ValueError(f"The config has bnb_4bit_quant_type={grid!r}, but {name} is missing.")
    if (length := math.prod(tensors.shape(name))) > _LONGEST_STATE:
        raise ValueError(f"{name} has {length} entries; the limit is {_LONGEST_STATE}.")
    state = Settings(parse_json(tensors[name].tobytes(), name), name)
    state.refuse_others(_STATE)
    state.choice("quant_type", [grid])
    state.choice("shape", [[layer.outputs, layer.inputs]])
    if nested != (state.get("nested_offset") is not None):
        raise ValueError(f"{name} disagrees with the config's bnb_4bit_use_double_quant={nested}.")
    return state


def _state_name(grid: str) -> str:
    return f"weight.quant_state.bitsandbytes__{grid}"


def _rows_of_words(data: np.ndarray, inputs: int, outputs: int) -> np.ndarray:
    """Starts each row on a word of its own."""
    if inputs % 8:
        rows = _nibbles(data)[: inputs * outputs].reshape(outputs, inputs)
        data = _bytes(np.pad(rows, ((0, 0), (0, -inputs % 8))))
    return data.view(np.uint32).reshape(outputs, -1)


def _run_of_bytes(words: np.ndarray, inputs: int) -> np.ndarray:
    """The inverse of `_rows_of_words`."""
    data = words.view(np.uint8)
    return _bytes(_nibbles(data).reshape(len(words), -1)[:, :inputs]) if inputs % 8 else data


def _nibbles(data: np.ndarray) -> np.ndarray:
    return np.stack([data >> 4, data & 15], -1).ravel()


def _bytes(nibbles: np.ndarray) -> np.ndarray:
    pairs = np.pad(nibbles.ravel(), (0, nibbles.size % 2)).reshape(-1, 2)
    return pairs[:, 0] << 4 | pairs[:, 1]


def _swapped(words: Array) -> Array:
    """Each byte's high nibble comes first. Shifts out of order take 4 times as long to compile."""
    return words >> 4 & 0x0F0F0F0F | (words & 0x0F0F0F0F) << 4


@functools.partial(jax.jit, static_argnames=("fmt", "inputs"))
def _unpack(words: Array, scales: Array, fmt: Format, inputs: int) -> QuantizedArray:
    values = codes.from_outputs_first(_swapped(words), _SHIFTS)[:, :inputs]
    return codes.assemble(values, scales.T, None, fmt)


def plan(layers: layout.Layers, floats: list[str], dtype: np.dtype) -> Export:
    grid = next(iter(layers.values())).format.grid
    layout.check_grids(layers, LAYOUT.grids)
    layout.check_grids(layers, (grid,))
    for module, weight in layers.items():
        if weight.format.levels != LEVELS[grid]:
            raise ValueError(f"{module} does not use its levels for {grid}")
        _blocks(module, weight)
    settings = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": grid,
        # Its double quantization differs from ours, so it would round the scales again.
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": dtype.name,
        "llm_int8_skip_modules": floats,
    }

    def tensors(module: str) -> dict[str, Any]:
        weight = layers[module]
        (block, scales), shape = _blocks(module, weight), [weight.outputs, weight.inputs]
        state = {"quant_type": grid, "blocksize": block, "dtype": dtype.name, "shape": shape}
        return {
            "weight": _run_of_bytes(np.asarray(_pack(weight)), weight.inputs).reshape(-1, 1),
            "weight.absmax": scales,
            "weight.quant_map": np.asarray(LEVELS[grid], np.float32),
            _state_name(grid): np.frombuffer(json.dumps(state).encode(), np.uint8),
        }

    return Export(settings, tensors, [])


def _blocks(module: str, weight: QuantizedArray) -> tuple[int, np.ndarray]:
    """Returns the size of a block over which the scale never changes, and each block's scale."""
    unit = math.gcd(BLOCKS[0], weight.inputs, weight.format.group_length(weight.inputs))
    scales = GroupScales.of(weight).regrouped(unit).scales.T.ravel()
    for block in (max(unit, _USUAL_BLOCK), BLOCKS[-1]):
        step = block // unit
        if step == 1 or np.array_equal(scales[::step].repeat(step)[: len(scales)], scales):
            return block, scales[::step]
    raise ValueError(
        f"{module} has {weight.inputs} inputs ({weight.format}), and it needs one scale for each "
        f"{block} weights in a row"
    )


@jax.jit
def _pack(weight: QuantizedArray) -> Array:
    return _swapped(codes.to_outputs_first(weight, _SHIFTS))


LAYOUT = Layout(reader, plan, tuple(LEVELS), BLOCKS, multiples=(32, 1), levels=LEVELS)
