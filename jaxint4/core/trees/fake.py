"""Rounding that a gradient passes through, for quantization-aware training."""

import functools
from typing import Any

from jaxint4.core.arrays.nearest import fake_quantize_array
from jaxint4.core.formats.format import INT4, Format
from jaxint4.core.trees.leaves import sharing_variables
from jaxint4.core.trees.quantizing import map_chosen


def fake_quantize(tree: Any, fmt: Format = INT4, **selection: Any) -> Any:
    """Returns `dequantize(quantize(tree, fmt))` to the bit, with the derivative of the identity.

    The weights stay float, so a format's `activations` play no part.

    Args:
        tree: An array [..., in, out], or any pytree or NNX model.
        **selection: `skip`, `include`, `axes`, `fn` and `args`, as in `quantize`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> weight = jnp.array([0.0, 15.0, 4.2])
        >>> fake_quantize(weight).tolist()
        [0.0, 15.0, 4.0]
        >>> jax.grad(lambda w: (fake_quantize(w) ** 2).sum())(weight).tolist()
        [0.0, 30.0, 8.0]
    """
    rounded = map_chosen(functools.partial(fake_quantize_array, fmt=fmt), tree, **selection)
    return sharing_variables(rounded, tree)  # so that a call updates the model's own statistics
