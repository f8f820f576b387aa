"""Choosing the precision that a tree's products round their inputs to."""

import dataclasses
from typing import Any

from jaxint4.core.arrays.lora import base_of, is_lora
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.formats.format import Activations
from jaxint4.core.paths import Patterns, select
from jaxint4.core.trees import quantizing
from jaxint4.core.trees.leaves import map_weights, named_leaves


def with_activations(
    tree: Any, activations: Activations | None, *, skip: Patterns = (), include: Patterns = ()
) -> Any:
    """Returns the weight, tree or model with products that round their inputs. Nothing is copied.

    Args:
        activations: "int8" for W4A8, "int4" for W4A4, or None to leave inputs float again.
        skip: Globs for quantized weights to leave as they are.
        include: Globs for a quantized embedding or output head, which is otherwise left out.

    Example:
        >>> import jax.numpy as jnp
        >>> with_activations(quantizing.quantize(jnp.ones((64, 8))), "int8")
        QuantizedArray(float32[64, 8], int4 asymmetric, group 64, int8 activations)
    """
    leaves = [leaf for leaf in named_leaves(tree) if is_quantized(base_of(leaf.value))]
    names = [name for leaf in leaves for name in leaf.names]
    wanted = {n for n in names if not activations or n.rpartition("/")[2] not in quantizing.TABLES}
    wanted, skipped = wanted | select(names, include, "include"), select(names, skip)
    chosen = {x.names[0] for x in leaves if wanted & {*x.names} and skipped.isdisjoint(x.names)}
    if activations is not None and not chosen:
        raise ValueError(
            "Only a quantized weight rounds its inputs, and none is chosen. Quantize first."
        )

    def switch(name: str, weight: Any) -> Any:
        if name not in chosen:
            return weight
        if is_lora(weight):
            return dataclasses.replace(weight, base=switch(name, weight.base))
        fmt = dataclasses.replace(weight.format, activations=activations)
        return dataclasses.replace(weight, format=fmt)

    return map_weights(switch, tree)
