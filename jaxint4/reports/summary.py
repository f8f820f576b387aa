"""What a model holds, layer by layer, and the memory that running it takes."""

import dataclasses
import functools
from typing import Any

import jax

from jaxint4.core.array import QuantizedArray
from jaxint4.core.lora import base_of, is_lora
from jaxint4.core.trees import named_leaves
from jaxint4.models.decoder import TABLES, Model
from jaxint4.models.decoding import slots_for
from jaxint4.models.sampling import check_count
from jaxint4.ops.matmul import explain
from jaxint4.reports.text import size, table


@dataclasses.dataclass(frozen=True)
class Layer:
    """One weight matrix.

    Attributes:
        bits: Per weight, padding aside.
        nbytes: All that is held.
        kernel: What multiplies it by one row; "lookup" for an embedding that is not the head.
    """

    name: str
    shape: tuple[int, ...]
    format: str
    bits: float
    nbytes: int
    kernel: str


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table. The totals count norms and biases too.

    Attributes:
        cache_bytes: What generation allocates for the context and batch asked about, if any.
        slow_paths: Why any layer runs without its fused kernel.
    """

    layers: tuple[Layer, ...]
    parameters: int
    nbytes: int
    bits_per_weight: float
    cache_bytes: int | None
    slow_paths: tuple[str, ...]

    @property
    def totals(self) -> str:
        return (
            f"{self.parameters:,} parameters in {size(self.nbytes)}: "
            f"{self.bits_per_weight:.2f} bits per weight"
        )

    def __repr__(self) -> str:
        rows = [
            (
                x.name,
                "x".join(map(str, x.shape)),
                x.format,
                f"{x.bits:.2f}",
                size(x.nbytes),
                x.kernel,
            )
            for x in self.layers
        ]
        lines = [table([("layer", "shape", "format", "bits", "bytes", "kernel"), *rows])]
        lines += [f"Slow path: {reason}" for reason in self.slow_paths] + [self.totals]
        if self.cache_bytes is not None:
            total = size(self.nbytes + self.cache_bytes)
            lines.append(f"The cache takes {size(self.cache_bytes)}: {total} with the weights")
        return "\n".join(lines)


def summary(model: Any, *, context: int | None = None, batch: int = 1) -> Summary:
    """Returns the format, bits, bytes and kernel of each layer of a model or any pytree.

    Args:
        context: Also count a model's cache, for `batch` sequences of this many tokens.
    """
    weights = {x.names[0]: x.value for x in named_leaves(model) if hasattr(x.value, "nbytes")}
    parameters = sum(weight.size for weight in weights.values())
    if not parameters:
        raise ValueError("There is nothing to summarize: the tree holds no arrays.")
    layers, slow_paths = [], dict[str, None]()
    for name, weight in weights.items():
        base = base_of(weight)
        quantized = isinstance(base, QuantizedArray)
        if weight.ndim < 2:
            continue
        kernel, reason = _kernel(model, name, weight)
        slow_paths[reason] = None
        fmt = str(base.format if quantized else base.dtype)
        bits = base.bits_per_weight if quantized else 8.0 * base.dtype.itemsize
        if is_lora(weight):
            fmt += f" + rank {weight.rank}"
            bits += 8 * (weight.nbytes - base.nbytes) / weight.size
        layers.append(Layer(name, tuple(weight.shape), fmt, bits, weight.nbytes, kernel))
    nbytes = sum(weight.nbytes for weight in weights.values())
    cache = None if context is None else _cache_bytes(model, context, batch)
    reasons = tuple(filter(None, slow_paths))
    return Summary(tuple(layers), parameters, nbytes, 8 * nbytes / parameters, cache, reasons)


def _kernel(model: Any, name: str, weight: Any) -> tuple[str, str]:
    """The kernel's name, and the reason if it is a slow path."""
    is_model = isinstance(model, Model)
    is_table = is_model and name in TABLES
    if is_table and weight is not model.head:
        return "lookup", ""
    weight = base_of(weight)
    if not is_model and not (isinstance(weight, QuantizedArray) and len(weight.weight_shape) == 2):
        return "-", ""  # the tree's own code decides
    width = weight.shape[-1 if is_table else -2]
    x: Any = jax.ShapeDtypeStruct((1, width), model.dtype if is_model else weight.dtype)
    choice = explain(x, weight, transpose=is_table)
    return choice.implementation, choice.reason if choice.fallback else ""


def _cache_bytes(model: Any, context: int, batch: int) -> int:
    if not isinstance(model, Model):
        raise TypeError("context applies to a loaded model; a plain tree has no cache.")
    check_count(context, "context", least=1)
    check_count(batch, "batch", least=1)
    model.check_length(context, "The context asked for")
    cache = jax.eval_shape(functools.partial(model.empty_cache, batch, slots_for(context)))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache))
