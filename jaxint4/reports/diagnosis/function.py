"""Diagnosing any tree: by the result of a function if there is one, and else by its weights."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.arrays.quantized import QuantizedArray, is_quantized, to_matrix
from jaxint4.core.paths import list_names
from jaxint4.core.progress import Progress
from jaxint4.core.trees.leaves import is_float, map_weights, named_leaves
from jaxint4.core.trees.quantizing import dequantize
from jaxint4.ops.fuse import fuse
from jaxint4.reports.diagnosis import rounding
from jaxint4.reports.diagnosis.findings import Estimate


class FunctionTrials:
    """Tries each rounded weight alone in the float tree. A stack counts as one weight."""

    measured = 128

    def __init__(self, model: Any, original: Any, fn: Callable[..., Any] | None, args: Any) -> None:
        self.metric = "output" if fn else "weights"
        self._model, self._fn, self._args = model, fn, args
        self._has_original = original is not None
        self._weights = {x.names[0]: x.value for x in named_leaves(model) if is_quantized(x.value)}
        self._reference = dequantize(model) if original is None else original
        self._floats = {name: x.value for x in named_leaves(self._reference) for name in x.names}
        shapes = {name: getattr(weight, "shape", None) for name, weight in self._floats.items()}
        if odd := [name for name, w in self._weights.items() if shapes.get(name) != w.shape]:
            raise ValueError(f"The model and its reference disagree about {list_names(odd)}.")

    def estimates(self, progress: Progress) -> Iterator[Estimate]:
        for name, weight in self._weights.items():
            rounding.check_float(name, self._floats[name])
            ours, theirs = (_matrix(x, weight) for x in (self._changed(name), self._floats[name]))
            channels = np.asarray(jnp.sqrt((theirs**2).mean(1)))
            yield Estimate(name, weight.format, ours, theirs, None, channels)

    def measure(self, names: list[str], progress: Progress) -> tuple[dict[str, float], Any]:
        if (fn := self._fn) is None:
            return {}, {}
        # Each trial has the reference's own shapes and types, so one program serves them all.
        run, found = jax.jit(lambda tree: _floats_of(fuse(fn)(tree, *self._args))), {}
        if not jnp.isfinite(exact := run(self._reference)).all():
            raise ValueError("fn's result holds NaN or infinity, even with the float weights.")
        for name in names:
            trial = _with(self._reference, name, self._changed(name))
            found[name] = float(rounding.relative_error(run(trial), exact))
            progress(len(found), len(names))
        if not self._has_original:
            return found, {}
        return found, {"total": float(rounding.relative_error(run(self._model), exact))}

    def _changed(self, name: str) -> Array:
        weight = self._weights[name]
        return (
            weight.dequantize(jnp.float32)
            if self._has_original
            else rounding.rounded_again(name, weight)
        )


def _matrix(dense: Any, like: QuantizedArray) -> Array:
    """[inputs, outputs], with a stack's matrices side by side."""
    axes = tuple(len(like.stack_shape) + axis for axis in like.in_axes)
    return to_matrix(jnp.asarray(dense, jnp.float32), axes)


def _with(tree: Any, name: str, weight: Array) -> Any:
    return map_weights(lambda path, old: weight.astype(old.dtype) if path == name else old, tree)


def _floats_of(result: Any) -> Array:
    if not (arrays := [leaf for leaf in jax.tree.leaves(result) if is_float(leaf)]):
        raise TypeError(
            "fn must return float arrays, such as logits, whose change can be measured."
        )
    return jnp.concatenate([jnp.ravel(array).astype(jnp.float32) for array in arrays])
