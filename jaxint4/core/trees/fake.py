"""Fake quantization with a straight-through gradient, for quantization-aware training."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from jaxint4.core.arrays.nearest import fake_quantize_array
from jaxint4.core.formats.format import INT4, Format
from jaxint4.core.paths import Patterns
from jaxint4.core.trees.leaves import sharing_variables
from jaxint4.core.trees.quantizing import Axes, map_chosen


def fake_quantize(
    tree: Any,
    fmt: Format = INT4,
    *,
    skip: Patterns = (),
    include: Patterns = (),
    axes: Axes | Mapping[str, Axes] | None = None,
    fn: Callable[..., Any] | None = None,
    args: Any = (),
) -> Any:
    """Returns `dequantize(quantize(tree, fmt))` to the bit, with the derivative of the identity.

    The arguments are those of `quantize`. The weights stay float, so a format's `activations` play
    no part.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> weight = jnp.array([0.0, 15.0, 4.2])
        >>> fake_quantize(weight).tolist()
        [0.0, 15.0, 4.0]
        >>> jax.grad(lambda w: (fake_quantize(w) ** 2).sum())(weight).tolist()
        [0.0, 30.0, 8.0]
    """
    convert = functools.partial(fake_quantize_array, fmt=fmt)
    rounded = map_chosen(convert, fmt, tree, skip, include, axes, fn, args)
    return sharing_variables(rounded, tree)  # so that a call updates the model's own statistics
