"""4-bit weights for JAX."""

from jaxint4.core.array import QuantizedArray
from jaxint4.core.format import INT4, NF4, Format
from jaxint4.core.nearest import quantize_array as quantize
from jaxint4.ops.matmul import explain, matmul
from jaxint4.ops.product import SlowPathWarning

__all__ = [
    "INT4",
    "NF4",
    "Format",
    "QuantizedArray",
    "SlowPathWarning",
    "explain",
    "matmul",
    "quantize",
]
