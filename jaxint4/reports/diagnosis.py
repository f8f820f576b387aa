"""Where quantization hurts a model, and why."""

from collections.abc import Callable
from typing import Any

from jaxint4.core.adapters import without_lora
from jaxint4.core.array import is_quantized
from jaxint4.core.calls import as_arguments
from jaxint4.core.checks import check_count
from jaxint4.core.format import INT4, Format
from jaxint4.core.trees import named_leaves, quantize
from jaxint4.models.decoder import Model
from jaxint4.reports.budget import is_table
from jaxint4.reports.findings import Diagnosis
from jaxint4.reports.model_damage import of_model
from jaxint4.reports.tree_damage import of_tree


def diagnose(
    model: Any,
    reference: Any = None,
    tokens: Any = None,
    *,
    format: Format | None = None,
    measured: int | None = None,
    fn: Callable[..., Any] | None = None,
    args: Any = (),
    progress: Callable[[int, int], None] | None = None,
) -> Diagnosis:
    """Finds the layers whose rounding hurts most, and gathers what the plots show.

    Args:
        model: A language model or any tree. Its adapters are left out. A float one is rounded to
            nearest in `format`, by default INT4, and is then its own reference.
        reference: The float model that it was quantized from.
        tokens: For a language model: int[windows, time], or a sequence from all over which up to
            1,024 are taken. By default, text that the model writes.
        measured: How many layers to measure by swapping each in alone: a language model's 8
            worst estimates by default, and in any other tree the 128 worst weights.
        fn: For any other tree: the effect is measured on `fn(model, *args)`.
        progress: Called with the count of steps done so far, and their total.
    """
    if measured is not None:
        check_count(measured, "measured", least=0)
    is_model, args = isinstance(model, Model), as_arguments(args)
    if (fn or args) if is_model else (tokens is not None or (args and not fn)):
        raise ValueError("A language model takes tokens. Any other tree takes fn, with its args.")
    model = without_lora(model)
    if not any(is_quantized(x.value) and not is_table(x.names[0]) for x in named_leaves(model)):
        if reference is not None:
            raise ValueError("The model is not quantized, so it takes no reference.")
        model, reference = quantize(model, format or INT4, fn=fn, args=args), model
    elif format:
        raise ValueError("The model is quantized already, so it takes no format.")
    progress = progress or (lambda *_: None)
    if is_model:
        return of_model(model, reference, tokens, 8 if measured is None else measured, progress)
    return of_tree(model, reference, fn, args, 128 if measured is None else measured, progress)
