"""GPTQ: codes packed along the inputs, zero points along the outputs, and each input's group."""

import functools
import re
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxint4.checkpoints.files.tensors import FLOATS, Tensors
from jaxint4.checkpoints.foreign import codes, layout
from jaxint4.checkpoints.foreign.codes import GroupScales
from jaxint4.checkpoints.foreign.layout import WORDS, Export, Layout, Matrix, Stored
from jaxint4.checkpoints.foreign.settings import Settings
from jaxint4.checkpoints.sharded import Piece
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import Format
from jaxint4.models.names import HEAD, is_linear

PER_LAYER = ("bits", "group_size", "sym", "desc_act")
# These change no weight: they record how it was calibrated, or choose another loader's kernel.
IGNORED = """
    act_group_aware amp autoround_version backend batch_size block_name_to_quantize
    cache_block_outputs damp_auto_increment damp_percent dataset disable_exllama
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input exllama_config
    gradient_accumulate_steps iters low_gpu_mem_usage lr max_input_length meta method minmax_lr
    model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block mse
    n_samples nsamples pack_impl pad_token_id quant_method scale_dtype seqlen static_groups
    tokenizer train_bs true_sequential use_cuda_fp16 use_exllama
""".split()  # noqa: SIM905
_READ = "checkpoint_format", "format", "dynamic", "lm_head", "modules_in_block_to_quantize"
_VERSIONS = "gptq", "gptq_v2"


def reader(settings: Settings) -> layout.Describe:
    settings.refuse_others([*PER_LAYER, *IGNORED, *_READ, "pack_dtype", "data_type"])
    settings.choice("pack_dtype", ["int32"], "int32")
    settings.choice("data_type", ["int"], "int")
    version = settings.choice("checkpoint_format", _VERSIONS, settings.get("format", "gptq"))
    settings.choice("format", [version], version)
    _format(settings)
    head = settings.flag("lm_head")
    key = "modules_in_block_to_quantize"
    if isinstance(listed := settings.get(key, []), list):
        listed = [name for part in listed for name in (part if isinstance(part, list) else [part])]
    chosen = tuple(Settings({key: listed}).names(key))

    def describe(layer: Matrix, tensors: Tensors | None) -> Stored | None:
        module = layer.module
        is_chosen = module.endswith(chosen) if chosen else is_linear(module)
        if not (is_chosen or (head and module == HEAD)):
            return None
        own = module_settings(settings, module)
        has_groups = bool(tensors and f"{module}.g_idx" in tensors)
        return _stored(layer, own, version, has_groups) if own else None

    return describe


def module_settings(settings: Settings, module: str) -> Settings | None:
    """Applies the first of gptqmodel's `dynamic` rules that matches. None leaves it float."""
    rules = settings.part("dynamic")
    for pattern in rules.values:
        if settings.matches(pattern.removeprefix("-:").removeprefix("+:"), module):
            if pattern.startswith("-:"):
                return None
            rules.part(pattern).refuse_others([*PER_LAYER, *IGNORED])
            return Settings(settings.values | rules.part(pattern).values)
    return settings


def skip_rules(floats: list[str]) -> dict[str, Any]:
    """Tells gptqmodel that these layers are float, or it would give them random weights."""
    rules: dict[str, Any] = {f"-:{re.escape(name)}$": {} for name in floats if name != HEAD}
    return {"dynamic": rules} if rules else {}


def _format(settings: Settings) -> Format:
    grid: Any = f"int{settings.choice('bits', (4, 8))}"
    return Format(grid, settings.group_size(128), settings.flag("sym", True))


def _stored(layer: Matrix, settings: Settings, version: str, has_groups: bool) -> Stored:
    (module, inputs, outputs), fmt, act_order = layer, _format(settings), settings.flag("desc_act")
    groups, per_word = fmt.group_count(inputs), 32 // fmt.bits
    tensors = {
        "qweight": ((-(-inputs // per_word), outputs), WORDS),
        "qzeros": ((groups, -(-outputs // per_word)), WORDS),
        "scales": ((groups, outputs), FLOATS),
    } | ({"g_idx": ((inputs,), ("I32", "I64"))} if has_groups or act_order else {})

    def read(found: dict[str, np.ndarray], piece: Piece) -> QuantizedArray:
        order = codes.order_of(found.get("g_idx"), fmt, f"{module}.g_idx")
        if order is not None and not act_order:
            raise ValueError(f"{module}.g_idx is shuffled, but the config has desc_act=False.")
        # Version 1 stores each zero point minus 1. It subtracted whole words, so fields borrow.
        zeros = found["qzeros"].view(np.uint32) + _ones(fmt) * np.uint32(version == "gptq")
        if fmt.symmetric and (zeros[:, : outputs // per_word] != _ones(fmt) * fmt.midpoint).any():
            raise ValueError(
                f"{module}.qzeros disagrees with the config's sym=True and "
                f"checkpoint_format={version!r}."
            )
        piece = piece.given(order)
        parts = (piece.of(x, 0) for x in (found["qweight"], found["scales"], zeros))
        return _unpack(*parts, order, fmt, inputs // piece.inputs[1])

    return Stored(fmt, tensors, read, "scales", act_order)  # type: ignore[arg-type]


def _ones(fmt: Format) -> np.uint32:
    return np.uint32(sum(1 << shift for shift in codes.in_sequence(fmt.bits)))


@functools.partial(jax.jit, static_argnames=("fmt", "inputs"))
def _unpack(
    words: Array, scales: Array, zeros: Array, order: Array | None, fmt: Format, inputs: int
) -> QuantizedArray:
    shifts = codes.in_sequence(fmt.bits)
    points = None if fmt.symmetric else codes.split(zeros, 1, shifts)[:, : scales.shape[1]]
    values = codes.from_inputs_first(words, shifts)[:, :inputs]
    return codes.assemble(values, scales, points, fmt, order)


def plan(layers: layout.Layers, floats: list[str], dtype: np.dtype) -> Export:
    first = next(iter(layers.values())).format
    layout.check_grids(layers, LAYOUT.grids, ordered=True)
    layout.check_grids(layers, (first.grid,), ordered=True)
    for side in ("inputs", "outputs"):
        layout.check_multiple(layers, side, 32 // first.bits)
    size = None if layout.is_per_channel(layers) else layout.shared_group(layers, least=16)
    layout.check_scales_fit(layers, np.float16)
    symmetric = layout.is_symmetric(layers.values())
    act_order = any(weight.order is not None for weight in layers.values())
    settings: dict[str, Any] = {
        "quant_method": "gptq",
        "bits": first.bits,
        "group_size": size or -1,
        "sym": symmetric,
        "desc_act": act_order,
        # Readers disagree about a zero point of 0 in version 1, which only symmetric files lack.
        "checkpoint_format": "gptq" if symmetric else "gptq_v2",
    }
    if not symmetric:  # under both keys: a reader that missed it would shift every weight
        settings["format"] = "gptq_v2"
    if rules := skip_rules(floats):  # transformers reads only the list
        settings |= rules | {"modules_in_block_to_quantize": [list(layers)]}

    def tensors(module: str) -> dict[str, Any]:
        weight, shifts = layers[module], codes.in_sequence(first.bits)
        groups = GroupScales.of(weight).regrouped(size)
        words, zeros = codes.pack_words(weight, groups.zeros - np.uint8(symmetric), 0, shifts)
        rows = np.arange(weight.inputs) if weight.order is None else np.argsort(weight.order)
        g_idx, scales = (rows // groups.length).astype(np.int32), groups.scales.astype(np.float16)
        return {"qweight": words, "qzeros": zeros, "scales": scales, "g_idx": g_idx}

    cautions = ["vLLM refuses asymmetric GPTQ; compressed-tensors and awq have zero points"]
    cautions = cautions * (not symmetric) + ["vLLM refuses GPTQ with act-order"] * act_order
    return Export(settings, tensors, cautions + layout.group_cautions([size]))


LAYOUT = Layout(reader, plan, ("int4", "int8"), (None, *layout.SERVED_GROUPS), multiples=(32, 8))
