"""How Flax holds a quantized weight. Importing this module imports Flax."""

from typing import Any

from flax import nnx
from flax.core import meta

from jaxint4.core.array import QuantizedArray

# linen unboxes a parameter before it checks its shape: see `QuantizedArray.unbox`.
meta.AxisMetadata.register(QuantizedArray)


class Frozen(nnx.Variable):
    """Holds a `QuantizedArray` in an NNX model. Not an `nnx.Param`, so optimizers pass it by."""


def is_box(value: object) -> bool:
    """Whether this is one of Flax's wrappers around a weight."""
    boxes = (nnx.Variable, meta.AxisMetadata)
    return isinstance(value, boxes) and not isinstance(value, QuantizedArray)


def unbox(box: Any) -> Any:
    """Returns what a box holds, without the hooks that run when a layer reads it."""
    return box.get_raw_value() if isinstance(box, nnx.Variable) else box.value


def rebox(box: Any, value: Any) -> Any:
    """Returns a new box like this one, frozen exactly when the value is quantized."""
    if not isinstance(box, nnx.Variable):
        return box.replace_boxed(value)
    kind, metadata = type(box), dict(box.get_metadata())
    if isinstance(value, QuantizedArray) and kind is not Frozen:
        # The weight's axis names do not describe the packed arrays, so they wait for its return.
        metadata["dense"] = (kind, metadata.pop("out_sharding", None))
        kind = Frozen
    elif kind is Frozen and not isinstance(value, QuantizedArray):
        kind, sharding = metadata.pop("dense", (nnx.Param, None))
        metadata |= {} if sharding is None else {"out_sharding": sharding}
    return kind.from_metadata(value, metadata)
