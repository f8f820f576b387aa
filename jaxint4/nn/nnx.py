"""`Int4Dense` for Flax NNX."""

import functools
from typing import Any, Self

import jax
from flax import nnx
from jax import Array

from jaxint4.core.arrays.lora import base_of
from jaxint4.core.arrays.nearest import quantize_array
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.formats.format import INT4, Format
from jaxint4.core.trees.variables import Frozen, rebox
from jaxint4.nn.affine import affine, refuse_dot_general


class Int4Dense(nnx.Linear):
    """An `nnx.Linear` whose kernel is quantized and `Frozen`. The bias still trains.

    It takes `format` and all of `nnx.Linear`'s arguments, and starts from the weights that
    `nnx.Linear` would draw from the same `rngs`.

    Example:
        >>> layer = Int4Dense(64, 8, rngs=nnx.Rngs(0))
        >>> layer(jax.numpy.ones((2, 64))).shape, list(nnx.state(layer, nnx.Param))
        ((2, 8), ['bias'])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        format: Format = INT4,
        rngs: nnx.Rngs,
        **linear_options: Any,
    ) -> None:
        super().__init__(in_features, out_features, rngs=rngs, **linear_options)
        self._freeze(format)

    @classmethod
    def from_linear(cls, linear: nnx.Linear, format: Format | None = None) -> Self:
        """Returns a quantized copy of a layer, or of a stack of layers.

        Args:
            linear: The layer to copy, with its bias and settings.
            format: By default INT4, or the kernel's own if it is quantized already.
        """
        if type(linear).__call__ not in (nnx.Linear.__call__, cls.__call__):
            raise TypeError(f"from_linear takes a plain nnx.Linear, got {type(linear).__name__}.")
        layer: Any = nnx.clone(linear)
        object.__setattr__(layer, "__class__", cls)
        layer._freeze(format)
        return layer

    @property
    def format(self) -> Format | None:
        """The kernel's format; None once it is dequantized."""
        kernel = base_of(self.kernel.get_raw_value())
        return kernel.format if is_quantized(kernel) else None

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        kernel: Any = self.kernel.get_raw_value()
        if not is_quantized(base_of(kernel)):
            if isinstance(self.kernel, Frozen):
                raise TypeError(
                    "Int4Dense was updated with a float kernel. "
                    "Quantize the state first, with jaxint4.quantize(state, format)."
                )
            return super().__call__(inputs, out_sharding)  # after `dequantize`
        bias = None if self.bias is None else self.bias[...]
        promote = functools.partial(self.promote_dtype, dtype=self.dtype)
        outputs = affine(inputs, kernel, bias, promote, self.preferred_element_type)
        return outputs if out_sharding is None else jax.sharding.reshard(outputs, out_sharding)

    def _freeze(self, fmt: Format | None) -> None:
        refuse_dot_general(self.dot_general)
        kernel = base_of(self.kernel.get_raw_value())
        if not is_quantized(kernel):
            kernel = quantize_array(self.kernel[...], fmt or INT4, name="The kernel")
            self.kernel = rebox(self.kernel, kernel)
        elif fmt not in (None, kernel.format):
            raise ValueError(
                f"The kernel is quantized already, as {kernel.format}. "
                "Dequantize the layer to change its format."
            )
