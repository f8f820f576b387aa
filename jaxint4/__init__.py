"""4-bit weights for JAX."""

import pkgutil
from typing import TYPE_CHECKING, Any

from jaxint4.core.arrays.lora import LoraArray
from jaxint4.core.arrays.quantized import QuantizedArray
from jaxint4.core.formats.format import INT4, NF4, Format
from jaxint4.core.slow import SlowPathWarning
from jaxint4.core.trees.activations import with_activations
from jaxint4.core.trees.adapters import add_lora, combine, partition, with_dropout
from jaxint4.core.trees.fake import fake_quantize
from jaxint4.core.trees.meshes import make_mesh, shard
from jaxint4.core.trees.quantizing import dequantize, quantize
from jaxint4.core.version import __version__ as __version__
from jaxint4.ops.matmul.api import explain, matmul

# Imported on first use, so that `import jaxint4` costs little more than `import jax`.
# Each is "module:attribute" or a module, and is repeated below for type checkers.
_LAZY = {
    "Card": "jaxint4.checkpoints.card:Card",
    "Frozen": "jaxint4.core.trees.variables:Frozen",
    "Int4Dense": "jaxint4.nn.nnx:Int4Dense",
    "linen": "jaxint4.nn.linen",
    "Model": "jaxint4.models.decoder:Model",
    "Tokenizer": "jaxint4.data.tokenizer:Tokenizer",
    "calibrate": "jaxint4.calibration.pipeline:calibrate",
    "evaluate": "jaxint4.reports.evaluation.api:evaluate",
    "generate": "jaxint4.generation.generate:generate",
    "stream": "jaxint4.generation.generate:stream",
    "load": "jaxint4.checkpoints.loading:load",
    "load_tokenizer": "jaxint4.checkpoints.loading:load_tokenizer",
    "save": "jaxint4.checkpoints.saving:save",
    "save_adapter": "jaxint4.checkpoints.saving:save_adapter",
    "merge_lora": "jaxint4.merging.api:merge_lora",
    "Trainer": "jaxint4.train.trainer:Trainer",
    "Batches": "jaxint4.data.batches:Batches",
    "read_examples": "jaxint4.data.examples:read_examples",
    "next_token_loss": "jaxint4.train.loss:next_token_loss",
    "summary": "jaxint4.reports.summary.api:summary",
    "fuse": "jaxint4.ops.fuse:fuse",
    "weight_uses": "jaxint4.ops.fuse:weight_uses",
    "Memory": "jaxint4.generation.prefill:Memory",
    "diagnose": "jaxint4.reports.diagnosis.api:diagnose",
    "report": "jaxint4.reports.page:report",
    "exact_match": "jaxint4.reports.evaluation.answers:exact_match",
    "plots": "jaxint4.reports.plots",
}

if TYPE_CHECKING:
    from jaxint4.calibration.pipeline import calibrate
    from jaxint4.checkpoints.card import Card
    from jaxint4.checkpoints.loading import load, load_tokenizer
    from jaxint4.checkpoints.saving import save, save_adapter
    from jaxint4.core.trees.variables import Frozen
    from jaxint4.data.batches import Batches
    from jaxint4.data.examples import read_examples
    from jaxint4.data.tokenizer import Tokenizer
    from jaxint4.generation.generate import generate, stream
    from jaxint4.generation.prefill import Memory
    from jaxint4.merging.api import merge_lora
    from jaxint4.models.decoder import Model
    from jaxint4.nn import linen
    from jaxint4.nn.nnx import Int4Dense
    from jaxint4.ops.fuse import fuse, weight_uses
    from jaxint4.reports import plots
    from jaxint4.reports.diagnosis.api import diagnose
    from jaxint4.reports.evaluation.answers import exact_match
    from jaxint4.reports.evaluation.api import evaluate
    from jaxint4.reports.page import report
    from jaxint4.reports.summary.api import summary
    from jaxint4.train.loss import next_token_loss
    from jaxint4.train.trainer import Trainer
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
    "Batches",
    "Card",
    "Format",
    "Frozen",
    "Int4Dense",
    "LoraArray",
    "Memory",
    "Model",
    "QuantizedArray",
    "SlowPathWarning",
    "Tokenizer",
    "Trainer",
    "add_lora",
    "calibrate",
    "combine",
    "dequantize",
    "diagnose",
    "evaluate",
    "exact_match",
    "explain",
    "fake_quantize",
    "fuse",
    "generate",
    "linen",
    "load",
    "load_tokenizer",
    "make_mesh",
    "matmul",
    "merge_lora",
    "next_token_loss",
    "partition",
    "plots",
    "quantize",
    "read_examples",
    "report",
    "save",
    "save_adapter",
    "shard",
    "stream",
    "summary",
    "weight_uses",
    "with_activations",
    "with_dropout",
]
