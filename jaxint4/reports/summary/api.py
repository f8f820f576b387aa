"""What a model holds, layer by layer, and the memory that running it takes."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxint4.checkpoints.loading import choose_formats, float_type
from jaxint4.checkpoints.weights import convert
from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.checks import check_count
from jaxint4.core.formats.format import Format
from jaxint4.core.formats.packing import default_layout
from jaxint4.core.paths import Patterns
from jaxint4.core.platform import default_platform
from jaxint4.core.trees.adapters import add_lora
from jaxint4.core.trees.calls import as_arguments, to_jit_tree
from jaxint4.core.trees.contractions import Usage
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.core.trees.quantizing import quantize, traced_axes
from jaxint4.models.decoder import Model, default_dtype, weight_shapes
from jaxint4.ops.attention.cache import CacheType
from jaxint4.ops.choice import Choice
from jaxint4.reports.summary import kernels
from jaxint4.reports.summary.bits import nbytes
from jaxint4.reports.summary.budget import Budget, budget, cache_of
from jaxint4.reports.summary.layer import Layer, describe
from jaxint4.reports.summary.outline import once_per_shape, read_outline
from jaxint4.reports.summary.platforms import Platform, as_if_on
from jaxint4.reports.summary.text import budget_text, layers_text
from jaxint4.reports.text import size


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table. The totals count norms and biases too, but adapters only as bytes.

    Attributes:
        cache_bytes: What generation allocates for the context and batch asked about, if any.
        slow_paths: Why any layer runs without its fused kernel.
        platform: The platform that the kernels and padding were chosen for.
        attention: For a language model, the kernels that run it in one step of decoding.
    """

    layers: tuple[Layer, ...]
    parameters: int
    nbytes: int
    bits_per_weight: float
    cache_bytes: int | None
    slow_paths: tuple[str, ...]
    budget: Budget
    platform: str
    attention: tuple[Choice, ...] = ()

    @property
    def totals(self) -> str:
        return (
            f"{self.parameters:,} parameters in {size(self.nbytes)}: "
            f"{self.bits_per_weight:.2f} bits per weight"
        )

    def text(self, every_layer: bool = False) -> str:
        """In a long table, layers that differ only in their number share a row by default."""
        parts = (
            layers_text(self.layers, self.slow_paths, every_layer),
            *(f"attention runs on {choice}" for choice in self.attention),
            budget_text(self.budget, self.platform),
            self.totals,
        )
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return self.text()


def summary(
    model: Any,
    *,
    context: int | None = None,
    batch: int = 1,
    cache: CacheType | None = None,
    rank: int | None = None,
    optimizer: Any = None,
    format: Format | None = None,
    skip: Patterns = (),
    head_format: Format | None = None,
    dtype: DTypeLike | None = None,
    platform: Platform | None = None,
    fn: Callable[..., Any] | None = None,
    args: Any = (),
) -> Summary:
    """Returns each layer's format, bits, bytes and kernel, and the memory budget.

    Args:
        model: A model or any pytree, of arrays or of their shapes. Or a checkpoint's folder, a
            config.json or a hub id, of which no weights are read.
        context: Count a model's cache too, for `batch` sequences of this many tokens.
        batch: Also the rows that a model's kernels are chosen for, as in one step of decoding.
        cache: The cache's type; by default, the activations'.
        rank: Count adapters of this rank on every linear layer.
        optimizer: The Optax optimizer whose state to count for adapters; by default, Adam's.
        format: Describe a float model as if it were quantized. This and the next three are as
            in `load`.
        platform: "cpu", "gpu" or "tpu", which this machine need not have.
        fn: For any other tree: `fn(model, *args)` is traced to see which kernels `fuse` would run.

    Example:
        >>> from jaxint4 import INT4
        >>> tree = {"up": {"kernel": jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)}}
        >>> summary(tree, format=INT4).totals
        '16,777,216 parameters in 9.04 MB: 4.31 bits per weight'
    """
    check_count(batch, "batch", least=1)
    if skip and not format:
        raise ValueError("skip names layers to leave unquantized, so it needs a format.")
    follows_device = isinstance(model, Model) and model.dtype == default_dtype(model.weight_dtype)
    with as_if_on(platform):
        if isinstance(model, str | os.PathLike):
            model = read_outline(model)
        if rank is not None and any(is_lora(leaf.value) for leaf in named_leaves(model)):
            raise ValueError("The model has adapters already, so it takes no rank.")
        if not isinstance(model, Model):
            if context is not None or cache or head_format or dtype is not None:
                raise TypeError("context, cache, head_format and dtype are for language models.")
            return _of_tree(
                _planned(model, format, skip, rank, fn, args), batch, optimizer, fn, args
            )
        if fn or as_arguments(args):
            raise TypeError("A language model's kernels are known, so it takes no fn or args.")
        if follows_device:
            model = dataclasses.replace(model, dtype=default_dtype(model.weight_dtype))
        formats = choose_formats(weight_shapes(model.config), format, skip, head_format)
        model = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), model)
        model = convert(model, float_type(dtype), formats)
        weights = _weights(model)
        if rank is not None:
            adapt = once_per_shape(lambda w: jax.eval_shape(lambda w: add_lora(w, rank), w))
            weights |= {name: adapt(w) for name, w in weights.items() if name.endswith("kernel")}
        memory = budget(weights, cache_of(model, context, batch, cache), optimizer)
        choices = kernels.in_model(_matrices(weights), model, batch)
        return _summary(weights, choices, {}, memory, kernels.in_attention(model, batch, cache))


def _of_tree(tree: Any, rows: int, optimizer: Any, fn: Any, args: Any) -> Summary:
    weights, usages = _weights(tree), dict[str, Usage]()
    if fn or as_arguments(args):
        # Traced, so that abstract arrays work too.
        jax.eval_shape(
            lambda p: usages.update(traced_axes(p.unpack(), fn, args) or {}), to_jit_tree(tree)
        )
        choices = dict.fromkeys(usages, kernels.FLOAT) | kernels.in_function(fn, tree, args)
    else:
        choices = kernels.in_matmul(_matrices(weights), rows)
    return _summary(weights, choices, usages, budget(weights, None, optimizer))


def _summary(
    weights: dict[str, Any],
    choices: dict[str, Choice],
    usages: dict[str, Usage],
    memory: Budget,
    attention: tuple[Choice, ...] = (),
) -> Summary:
    if not (parameters := sum(math.prod(weight.shape) for weight in weights.values())):
        raise ValueError("There is nothing to summarize: the tree holds no arrays.")
    layers = tuple(
        describe(name, weight, choices.get(name), usages.get(name))
        for name, weight in _matrices(weights).items()
    )
    slow_paths = tuple(
        dict.fromkeys(x.reason for x in (*choices.values(), *attention) if x.fallback)
    )
    total, cache = nbytes(weights), memory.cache.nbytes if memory.cache else None
    sizes = parameters, total, 8 * total / parameters, cache
    return Summary(layers, *sizes, slow_paths, memory, default_platform(), attention)


def _planned(
    tree: Any, fmt: Format | None, skip: Patterns, rank: int | None, fn: Any, args: Any
) -> Any:
    """Returns the outline that `quantize` and then `add_lora` would give."""
    if not fmt and rank is None:
        return tree

    def plan(packed: Any) -> Any:
        tree = packed.unpack()
        tree = quantize(tree, fmt, skip=skip, fn=fn, args=args) if fmt else tree
        return to_jit_tree(tree if rank is None else add_lora(tree, rank, fn=fn, args=args))

    return jax.eval_shape(plan, to_jit_tree(tree)).unpack()


def _weights(tree: Any) -> dict[str, Any]:
    """Returns each weight's outline, packed as the default device would hold it."""

    def repack(node: Any) -> Any:
        if not is_quantized(node) or node.layout == default_layout():
            return node
        return jax.eval_shape(lambda one: one.with_layout(default_layout()), node)

    outline = once_per_shape(lambda weight: jax.tree.map(repack, weight, is_leaf=is_quantized))
    return {x.names[0]: outline(x.value) for x in named_leaves(tree) if _is_array(x.value)}


def _matrices(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: weight for name, weight in weights.items() if len(weight.shape) > 1}


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
