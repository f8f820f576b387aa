"""How Flax holds a quantized weight. Importing this module imports Flax."""

import dataclasses
from typing import Any

from flax import nnx
from flax.core import meta

from jaxint4.core.arrays.lora import LoraArray
from jaxint4.core.arrays.quantized import QuantizedArray

# linen unboxes a parameter before it checks its shape: see `QuantizedArray.unbox`.
meta.AxisMetadata.register(QuantizedArray)
meta.AxisMetadata.register(LoraArray)


class Frozen(nnx.Variable):
    """Holds a `QuantizedArray` in an NNX model. Not an `nnx.Param`, so optimizers skip it."""


def is_box(value: object) -> bool:
    """Whether this is one of Flax's wrappers around a weight."""
    if isinstance(value, LoraArray):
        return isinstance(value.base, nnx.Variable)
    boxes = (nnx.Variable, meta.AxisMetadata)
    return isinstance(value, boxes) and not isinstance(value, QuantizedArray)


def is_state(box: Any) -> bool:
    """Whether a variable holds what a model changes as it runs."""
    return isinstance(box, nnx.Cache | nnx.BatchStat | nnx.Intermediate)


def unbox(box: Any) -> Any:
    """Returns what a box holds, without the hooks that run when a layer reads it."""
    return box.get_raw_value() if isinstance(box, nnx.Variable | LoraArray) else box.value


def rebox(box: Any, value: Any) -> Any:
    """Returns a new box like this one, frozen exactly when the value is quantized."""
    if isinstance(box, LoraArray):
        return rebox(box.base, value)
    if not isinstance(box, nnx.Variable):
        return box.replace_boxed(value)
    if isinstance(value, LoraArray):  # variables inside, so that NNX's filters find the factors
        factors: dict[str, Any] = {"a": nnx.LoRAParam(value.a), "b": nnx.LoRAParam(value.b)}
        return dataclasses.replace(value, base=rebox(box, value.base), **factors)
    kind, metadata = type(box), dict(box.get_metadata())
    if isinstance(value, QuantizedArray) and kind is not Frozen:
        # The weight's axis names do not describe the packed arrays, so keep them for `dequantize`.
        metadata["dense"] = (kind, metadata.pop("out_sharding", None))
        kind = Frozen
    elif kind is Frozen and not isinstance(value, QuantizedArray):
        kind, sharding = metadata.pop("dense", (nnx.Param, None))
        metadata |= {} if sharding is None else {"out_sharding": sharding}
    return kind.from_metadata(value, metadata)
