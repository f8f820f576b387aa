"""AWQ's GEMM layout: codes and zero points packed along the outputs, interleaved."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxint4.checkpoints.files.tensors import FLOATS, Tensors
from jaxint4.checkpoints.foreign import codes, gptq, layout
from jaxint4.checkpoints.foreign.codes import GroupScales
from jaxint4.checkpoints.foreign.layout import WORDS, Export, Layout, Matrix, Stored
from jaxint4.checkpoints.foreign.settings import Settings
from jaxint4.checkpoints.sharded import Piece
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats import packing
from jaxint4.core.formats.format import Format
from jaxint4.models.names import HEAD, is_linear

_SHIFTS = 0, 16, 4, 20, 8, 24, 12, 28  # where in a word eight consecutive outputs lie
_FIXED = dict.fromkeys(("version", "format", "checkpoint_format"), "gemm") | {
    "bits": 4,
    "pack_dtype": "int32",
}
_READ = "group_size", "zero_point", "modules_to_not_convert", "lm_head", "dynamic"
# Zero points are stored whatever `sym` says, and AWQ never reorders inputs.
_UNUSED = "sym", "desc_act", "do_fuse", "fuse_max_seq_len", "modules_to_fuse"


def reader(settings: Settings) -> layout.Describe:
    settings.refuse_others([*_FIXED, *_READ, *_UNUSED, *gptq.IGNORED])
    for key, value in _FIXED.items():
        settings.choice(key, [value], value)
    if settings.get("backend") == "llm-awq":
        raise ValueError(f"{settings.name} has backend='llm-awq', whose packing is not supported.")
    head, is_skipped = settings.flag("lm_head"), settings.skip_list("modules_to_not_convert")
    is_symmetric = not settings.flag("zero_point", True)  # gptqmodel stores zero points even so

    def describe(layer: Matrix, tensors: Tensors | None) -> Stored | None:
        module, inputs, outputs = layer
        if not (is_linear(module) or (head and module == HEAD)):
            return None
        own = gptq.module_settings(settings, module)
        if not own or is_skipped(module, bool(tensors and f"{module}.qweight" in tensors)):
            return None
        own.choice("bits", [4], 4)
        fmt = Format("int4", own.group_size(128))
        groups, words = fmt.group_count(inputs), -(-outputs // 8)
        specs = {
            "qweight": ((inputs, words), WORDS),
            "qzeros": ((groups, words), WORDS),
            "scales": ((groups, outputs), FLOATS),
        }

        def read(found: dict[str, np.ndarray], piece: Piece) -> QuantizedArray:
            if is_symmetric and (found["qzeros"].view(np.uint32) != 0x88888888).any():
                raise ValueError(f"{module}.qzeros are not all 8, as zero_point=False implies.")
            return _unpack(*(piece.of(found[name], 0) for name in specs), fmt)

        return Stored(fmt, specs, read, "scales")  # type: ignore[arg-type]

    return describe


@functools.partial(jax.jit, static_argnames="fmt")
def _unpack(qweight: Array, qzeros: Array, scales: Array, fmt: Format) -> QuantizedArray:
    # Packed along the inputs first, so that whole words change places rather than single codes.
    inputs, outputs, shifts = len(qweight), scales.shape[1], codes.in_sequence(4)
    rows = packing.pad_axis(qweight.view(np.uint32), 0, 8).reshape(-1, 8, qweight.shape[1], 1)
    words = packing.join_words(rows >> np.uint32(_SHIFTS) & 15, shifts, 1, np.uint32)
    words = lax.collapse(lax.optimization_barrier(words), 1)[:, :outputs]
    values = codes.from_inputs_first(words, shifts)[:, :inputs]
    return codes.assemble(values, scales, codes.split(qzeros, 1, _SHIFTS)[:, :outputs], fmt)


def plan(layers: layout.Layers, floats: list[str], dtype: np.dtype) -> Export:
    layout.check_grids(layers, LAYOUT.grids)
    layout.check_multiple(layers, "outputs", 8)
    size = layout.shared_group(layers, least=16)
    layout.check_scales_fit(layers, np.float16)
    settings = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": size,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": floats,
    } | gptq.skip_rules(floats)

    def tensors(module: str) -> dict[str, Any]:
        groups = GroupScales.of(layers[module]).regrouped(size)
        words, zeros = codes.pack_words(layers[module], groups.zeros, 1, _SHIFTS)
        return {"qweight": words, "qzeros": zeros, "scales": groups.scales.astype(np.float16)}

    return Export(settings, tensors, layout.group_cautions([size]))


LAYOUT = Layout(reader, plan, ("int4",), layout.SERVED_GROUPS, (32, 8), asymmetric=("int4",))
