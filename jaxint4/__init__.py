"""4-bit weights for JAX."""

import pkgutil
from typing import TYPE_CHECKING, Any

from jaxint4.core.array import QuantizedArray
from jaxint4.core.format import INT4, NF4, Format
from jaxint4.core.slow import SlowPathWarning
from jaxint4.core.trees import dequantize, quantize
from jaxint4.ops.matmul import explain, matmul

# Imported on first use, so that `import jaxint4` costs little more than `import jax`.
# Each is "module:attribute" or a module, and is repeated below for type checkers.
_LAZY = {
    "Frozen": "jaxint4.core.variables:Frozen",
    "Int4Dense": "jaxint4.nn.nnx:Int4Dense",
    "linen": "jaxint4.nn.linen",
}

if TYPE_CHECKING:
    from jaxint4.core.variables import Frozen
    from jaxint4.nn import linen
    from jaxint4.nn.nnx import Int4Dense
else:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'jaxint4' has no attribute {name!r}")
        return pkgutil.resolve_name(_LAZY[name])

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "INT4",
    "NF4",
    "Format",
    "Frozen",
    "Int4Dense",
    "QuantizedArray",
    "SlowPathWarning",
    "dequantize",
    "explain",
    "linen",
    "matmul",
    "quantize",
]
