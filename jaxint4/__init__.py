"""4-bit weights for JAX."""

import ast
import pkgutil
from typing import TYPE_CHECKING, Any

from jaxint4.core.arrays.lora import LoraArray as LoraArray
from jaxint4.core.arrays.quantized import QuantizedArray as QuantizedArray
from jaxint4.core.formats.format import INT4 as INT4
from jaxint4.core.formats.format import NF4 as NF4
from jaxint4.core.formats.format import Format as Format
from jaxint4.core.slow import SlowPathWarning as SlowPathWarning
from jaxint4.core.trees.activations import with_activations as with_activations
from jaxint4.core.trees.adapters import add_lora as add_lora
from jaxint4.core.trees.adapters import combine as combine
from jaxint4.core.trees.adapters import partition as partition
from jaxint4.core.trees.adapters import with_dropout as with_dropout
from jaxint4.core.trees.fake import fake_quantize as fake_quantize
from jaxint4.core.trees.meshes import make_mesh as make_mesh
from jaxint4.core.trees.meshes import shard as shard
from jaxint4.core.trees.quantizing import dequantize as dequantize
from jaxint4.core.trees.quantizing import quantize as quantize
from jaxint4.core.version import __version__ as __version__
from jaxint4.ops.choice import Choice as Choice
from jaxint4.ops.matmul.api import explain as explain
from jaxint4.ops.matmul.api import matmul as matmul
from jaxint4.ops.matmul.ragged import ragged_matmul as ragged_matmul

if TYPE_CHECKING:
    # These are imported on first use, so that `import jaxint4` costs little more than `import jax`.
    from jaxint4.calibration.pipeline import calibrate as calibrate
    from jaxint4.checkpoints.card import Card as Card
    from jaxint4.checkpoints.loading import load as load
    from jaxint4.checkpoints.loading import load_tokenizer as load_tokenizer
    from jaxint4.checkpoints.saving import save as save
    from jaxint4.checkpoints.saving import save_adapter as save_adapter
    from jaxint4.core.trees.variables import Frozen as Frozen
    from jaxint4.data.batches import Batches as Batches
    from jaxint4.data.examples import read_examples as read_examples
    from jaxint4.data.tokenizer import Tokenizer as Tokenizer
    from jaxint4.generation.generate import generate as generate
    from jaxint4.generation.generate import stream as stream
    from jaxint4.generation.prefill import Memory as Memory
    from jaxint4.merging.api import merge_lora as merge_lora
    from jaxint4.merging.report import MergeReport as MergeReport
    from jaxint4.models.decoder import Model as Model
    from jaxint4.nn import linen as linen
    from jaxint4.nn.nnx import Int4Dense as Int4Dense
    from jaxint4.ops.fuse import fuse as fuse
    from jaxint4.ops.fuse import weight_uses as weight_uses
    from jaxint4.reports import plots as plots
    from jaxint4.reports.diagnosis.api import diagnose as diagnose
    from jaxint4.reports.evaluation.answers import exact_match as exact_match
    from jaxint4.reports.evaluation.api import Evaluation as Evaluation
    from jaxint4.reports.evaluation.api import evaluate as evaluate
    from jaxint4.reports.page import report as report
    from jaxint4.reports.summary.api import Summary as Summary
    from jaxint4.reports.summary.api import summary as summary
    from jaxint4.train.loss import next_token_loss as next_token_loss
    from jaxint4.train.steps import Diverged as Diverged
    from jaxint4.train.trainer import Trainer as Trainer
else:
    # The imports above are the only list of public names: this maps each to its module.
    _MODULES = {
        alias.asname: node.module
        for node in ast.walk(ast.parse(pkgutil.get_data(__name__, "__init__.py")))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }
    __all__ = sorted(_MODULES.keys() - {"__version__"})

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'jaxint4' has no attribute {name!r}")
        return getattr(__import__(_MODULES[name], fromlist=[name]), name)

    def __dir__() -> list[str]:
        return __all__
