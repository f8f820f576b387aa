"""4-bit weights for JAX."""

import pkgutil
from typing import TYPE_CHECKING, Any

from jaxint4.core.adapters import add_lora, combine, partition, with_dropout
from jaxint4.core.array import QuantizedArray
from jaxint4.core.format import INT4, NF4, Format
from jaxint4.core.lora import LoraArray
from jaxint4.core.slow import SlowPathWarning
from jaxint4.core.trees import dequantize, quantize
from jaxint4.ops.matmul import explain, matmul

# Imported on first use, so that `import jaxint4` costs little more than `import jax`.
# Each is "module:attribute" or a module, and is repeated below for type checkers.
_LAZY = {
    "Frozen": "jaxint4.core.variables:Frozen",
    "Int4Dense": "jaxint4.nn.nnx:Int4Dense",
    "linen": "jaxint4.nn.linen",
    "Model": "jaxint4.models.decoder:Model",
    "Tokenizer": "jaxint4.models.tokenizer:Tokenizer",
    "evaluate": "jaxint4.reports.evaluation:evaluate",
    "generate": "jaxint4.models.generation:generate",
    "stream": "jaxint4.models.generation:stream",
    "load": "jaxint4.checkpoints.loading:load",
    "load_tokenizer": "jaxint4.checkpoints.loading:load_tokenizer",
    "save": "jaxint4.checkpoints.saving:save",
    "summary": "jaxint4.reports.summary:summary",
}

if TYPE_CHECKING:
    from jaxint4.checkpoints.loading import load, load_tokenizer
    from jaxint4.checkpoints.saving import save
    from jaxint4.core.variables import Frozen
    from jaxint4.models.decoder import Model
    from jaxint4.models.generation import generate, stream
    from jaxint4.models.tokenizer import Tokenizer
    from jaxint4.nn import linen
    from jaxint4.nn.nnx import Int4Dense
    from jaxint4.reports.evaluation import evaluate
    from jaxint4.reports.summary import summary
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
    "LoraArray",
    "Model",
    "QuantizedArray",
    "SlowPathWarning",
    "Tokenizer",
    "add_lora",
    "combine",
    "dequantize",
    "evaluate",
    "explain",
    "generate",
    "linen",
    "load",
    "load_tokenizer",
    "matmul",
    "partition",
    "quantize",
    "save",
    "stream",
    "summary",
    "with_dropout",
]
