"""Which kernel each weight runs on."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxint4.core.arrays.lora import base_of
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.models.decoder import Model
from jaxint4.models.names import EMBEDDING, HEAD, PER_LAYER_EMBEDDING, is_stack
from jaxint4.models.stages.attention import SelfAttention
from jaxint4.ops.attention import api as attention
from jaxint4.ops.choice import Choice
from jaxint4.ops.matmul.api import explain
from jaxint4.ops.matmul.ragged import explain_ragged
from jaxint4.reports.summary.budget import is_table
from jaxint4.reports.summary.outline import once_per_shape

FLOAT = Choice("xla", "the weight is float, so the function's own code runs")
_LOOKUP = Choice("lookup", "only the rows of the tokens are read")


def in_model(matrices: Mapping[str, Any], model: Model, rows: int) -> dict[str, Choice]:
    """Returns each matrix's kernel in one step of decoding."""
    linear, head = (
        once_per_shape(functools.partial(_explain, rows, model.dtype, transpose))
        for transpose in (False, True)
    )
    routed = rows * max(site.active for site in model.config.sites)

    @once_per_shape
    def experts(stack: Any) -> Choice:
        x: Any = jax.ShapeDtypeStruct((routed, stack.shape[1]), model.dtype)
        return explain_ragged(x, stack)

    choices = {}
    for name, weight in matrices.items():
        if name.endswith("kernel"):
            choices[name] = (experts if is_stack(name) else linear)(weight)
        elif weight.ndim == 2 and not name.endswith("bias"):
            choices[name] = head(weight)
    lookups = [PER_LAYER_EMBEDDING, *[EMBEDDING] * (HEAD in matrices)]
    return choices | {name: _LOOKUP for name in lookups if name in matrices}


def in_attention(model: Model, rows: int, cache: str | None) -> tuple[Choice, ...]:
    """Returns the distinct attention kernels in one step of decoding."""
    stages = (stage for block in model.config.blocks for stage in block)
    configs = dict.fromkeys(x.attention for x in stages if isinstance(x, SelfAttention))
    choices = (attention.explain(x, rows, model.dtype, cache or model.dtype) for x in configs)
    return tuple(dict.fromkeys(choices))


def in_matmul(matrices: Mapping[str, Any], rows: int) -> dict[str, Choice]:
    """Returns the kernel that `matmul` would choose for each quantized matrix."""
    choose = once_per_shape(lambda w: _explain(rows, w.dtype, w.in_axes == (1,), w))
    return {
        name: _LOOKUP if is_table(name) else choose(base)
        for name, weight in matrices.items()
        if is_quantized(base := base_of(weight))
        and (len(base.weight_shape), len(base.in_axes)) == (2, 1)
    }


def in_function(fn: Callable[..., Any], tree: Any, args: Any) -> dict[str, Choice]:
    """Returns the kernels of `fuse(fn)`. A weight with several uses shows the slowest."""
    from jaxint4.ops.fuse import weight_uses

    def slowest(uses: list[Any]) -> Choice:
        use = max(uses, key=lambda use: (not use.fused, use.kind != "lookup", use.rows))
        if use.kind == "lookup":
            return dataclasses.replace(use.choice, implementation="lookup")
        return use.choice

    return {name: slowest(uses) for name, uses in weight_uses(tree, fn, args).items() if uses}


def _explain(rows: int, dtype: np.dtype, transpose: bool, weight: Any) -> Choice:
    x: Any = jax.ShapeDtypeStruct((rows, weight.shape[-1 if transpose else -2]), dtype)
    return explain(x, weight, transpose=transpose)
