"""Diagnosing any tree: by the result of a function if there is one, and else by its weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.array import QuantizedArray, is_quantized, to_matrix
from jaxint4.core.paths import list_names
from jaxint4.core.trees import dequantize, is_float, map_weights, named_leaves
from jaxint4.ops.fuse import fuse
from jaxint4.reports import rounding
from jaxint4.reports.findings import Damage, Diagnosis, gathered, ranked, sample_of


def of_tree(
    model: Any,
    original: Any,
    fn: Callable[..., Any] | None,
    args: Any,
    measured: int,
    progress: Callable[[int, int], None],
) -> Diagnosis:
    weights = {x.names[0]: x.value for x in named_leaves(model) if is_quantized(x.value)}
    reference = dequantize(model) if original is None else original
    floats = {name: x.value for x in named_leaves(reference) for name in x.names}
    if odd := [n for n, w in weights.items() if getattr(floats.get(n), "shape", None) != w.shape]:
        raise ValueError(f"The model and its reference disagree about {list_names(odd)}.")

    def changed(name: str) -> Array:
        if original is None:
            return rounding.rounded_again(name, weights[name])
        return weights[name].dequantize(jnp.float32)

    layers, samples = [], {}
    for name, weight in weights.items():
        rounding.check_float(name, floats[name])
        ours, theirs = (_matrix(dense, weight) for dense in (changed(name), floats[name]))
        channels = np.asarray(jnp.sqrt((theirs**2).mean(1)))
        layers.append(
            Damage(name, rounding.checked_error(name, ours, theirs), None, None, channels)
        )
        samples[name] = sample_of(name, weight.format, ours, theirs, original is not None)
    if fn is None:
        return gathered(layers, "weights", samples)

    # Each trial has the reference's own shapes and types, so one program serves them all.
    run = jax.jit(lambda tree: _floats_of(fn(tree, *args)))
    exact, worst, found = run(reference), ranked(layers)[:measured], dict[str, float]()
    if not jnp.isfinite(exact).all():
        raise ValueError("fn's result holds NaN or infinity, even with the float weights.")
    for layer in worst:
        trial = _with(reference, layer.name, changed(layer.name))
        found[layer.name] = float(rounding.relative_error(run(trial), exact))
        progress(len(found), len(worst))
    layers = [dataclasses.replace(x, measured=found.get(x.name)) for x in layers]
    if original is None:
        return gathered(layers, "output", samples)
    whole = jax.jit(lambda tree: _floats_of(fuse(fn)(tree, *args)))(model)
    return gathered(layers, "output", samples, total=float(rounding.relative_error(whole, exact)))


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
