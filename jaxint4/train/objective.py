"""A model and its loss, as functions of the trainable arrays and the model's mutable state."""

import functools
import inspect
import numbers
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.paths import Patterns, list_names, path_name
from jaxint4.core.slow import warn_once
from jaxint4.core.trees.adapters import combine, partition, with_dropout
from jaxint4.core.trees.calls import JitTree, to_jit_tree
from jaxint4.core.trees.leaves import map_weights, named_leaves
from jaxint4.ops.fuse import fuse
from jaxint4.train.loss import next_token_loss

# The model's mutable state by path, such as batch statistics and random streams.
Carried = dict[str, Any]

_MAX_TEXTS = 8  # each new string in a batch recompiles; warn after this many
_PRODUCTS = re.compile("matmul|dot|conv_general")


class Score(NamedTuple):
    """A batch's mean loss, and how many items it averages."""

    mean: Any
    weight: Any


class Objective:
    """See `Trainer` for the arguments.

    Attributes:
        start: The initial trainable arrays.
    """

    def __init__(
        self,
        model: Any,
        loss: Callable[..., Any] | None,
        include: Patterns,
        remat: bool | None,
        fused: bool,
    ) -> None:
        self.start, frozen = partition(model, include)
        self._frozen, self._structure = jax.tree.flatten(frozen)
        self._places = {name: place for place, name in enumerate(_by_path(frozen))}
        leaves = named_leaves(model)
        self._sharing = model if any(len(leaf.names) > 1 for leaf in leaves) else None
        self._has_dropout = any(is_lora(leaf.value) and leaf.value.dropout for leaf in leaves)
        self._texts: set[Any] = set()

        self._is_custom = loss is not None
        self._loss: Any = loss or functools.partial(next_token_loss, remat=remat)
        self._fused = fused
        self._score: Any = functools.partial(self._run, train=False)
        self._gradient: Any = functools.partial(self._differentiate, self._is_custom and remat)
        if (
            self._is_custom
        ):  # the default compiles a block at a time, far sooner than the whole model
            self._score, self._gradient = jax.jit(self._score), jax.jit(self._gradient)

    def model(self, trainable: Any, carried: Carried) -> Any:
        return self._shared(combine(trainable, self._frozen_with(carried)))

    def score(self, trainable: Any, carried: Carried, batch: Any, key: Array) -> Score:
        """Returns the loss in evaluation mode: no dropout, and the running statistics."""
        return self._score(trainable, self._operands(carried, batch), key)[0]

    def gradient(
        self, trainable: Any, carried: Carried, batch: Any, key: Array
    ) -> tuple[Score, Any, Carried]:
        """Returns the score, the gradient of `mean * weight`, and the new mutable state."""
        score, gradient, changed = self._gradient(trainable, self._operands(carried, batch), key)
        return score, gradient, carried | changed

    def _frozen_with(self, carried: Carried) -> Any:
        leaves = list(self._frozen)
        for name, value in carried.items():
            leaves[self._places[name]] = value
        return jax.tree.unflatten(self._structure, leaves)

    def _shared(self, model: Any) -> Any:
        """Ties the variables that NNX layers share again, since flattening separates them."""
        if self._sharing is None:
            return model
        values = {name: leaf.value for leaf in named_leaves(model) for name in leaf.names}
        return map_weights(lambda name, _: values[name], self._sharing)

    def _operands(self, carried: Carried, batch: Any) -> Any:
        frozen = self._frozen_with(carried)
        if not self._is_custom:
            return frozen, batch
        batch = as_arrays(batch)
        if len(self._texts) <= _MAX_TEXTS:
            self._texts.add(tuple(x for x in jax.tree.leaves(batch) if isinstance(x, str | bytes)))
        else:
            warn_once("each new text in a batch compiles the step again. Leave text out of them.")
        return to_jit_tree((frozen, batch))

    def _differentiate(
        self, remat: bool | None, trainable: Any, operands: Any, key: Array
    ) -> tuple[Score, Any, Carried]:
        def total(trainable: Any) -> tuple[Array, Any]:
            score, changed = self._run(trainable, operands, key, train=True)
            return score.mean * jax.lax.stop_gradient(score.weight), (score, changed)

        forward = jax.checkpoint(total, policy=_keeps_products) if remat else total
        gradient, (score, changed) = jax.grad(forward, has_aux=True)(trainable)
        if (
            self._is_custom
        ):  # a mean over nothing is NaN, and so are its gradient and its statistics
            before, counts = _by_path(operands.unpack()[0]), score.weight > 0
            gradient = jax.tree.map(lambda g: jnp.where(counts, g, 0), gradient)
            changed = {name: jnp.where(counts, new, before[name]) for name, new in changed.items()}
        return score, gradient, changed

    def _run(self, trainable: Any, operands: Any, key: Array, train: bool) -> tuple[Score, Carried]:
        frozen, batch = operands.unpack() if isinstance(operands, JitTree) else operands
        model = combine(trainable, frozen)
        if train and self._has_dropout:
            model = with_dropout(model, jax.random.fold_in(key, 1))
        if not self._is_custom:
            return Score(*self._loss(model, batch)), {}

        model = self._shared(model)
        if not train:
            set_to_evaluate(model)
        before = _by_path(model)
        given = options_for(self._loss, key, train)
        result = (fuse(self._loss) if self._fused else self._loss)(model, batch, **given)
        score, returned = _split_result(result)
        changed = {
            name: now for name, now in _by_path(model).items() if now is not before.get(name)
        }
        changed |= _changed_variables(returned, before)
        return score, {name: now for name, now in changed.items() if name in self._places}


def options_for(loss: Callable[..., Any], key: Array, train: bool) -> dict[str, Any]:
    """Returns `key` and `train` as keyword arguments, each only if the loss takes it."""
    taken = inspect.signature(loss).parameters
    return {name: value for name, value in {"key": key, "train": train}.items() if name in taken}


def as_arrays(batch: Any) -> Any:
    """Converts numbers and other libraries' tensors to arrays. Booleans and strings stay."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | bool | str | bytes):
            return leaf
        is_data = isinstance(leaf, numbers.Number) or hasattr(leaf, "__array__")
        array = np.asarray(leaf) if is_data else None
        if array is not None and array.dtype.kind in "OSU":
            return tuple(array.ravel().tolist())
        return leaf if array is None else array

    return jax.tree.map(convert, batch)


def set_to_evaluate(model: Any) -> None:
    """Turns off dropout and the updating of statistics, in place, in any NNX modules."""
    if nnx := sys.modules.get("flax.nnx"):
        for node in jax.tree.leaves(model, lambda node: isinstance(node, nnx.Module)):
            if isinstance(node, nnx.Module):
                node.eval()


def _keeps_products(primitive: Any, *_: Any, **__: Any) -> bool:
    return bool(_PRODUCTS.search(primitive.name))


def _by_path(tree: Any, is_leaf: Any = None) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def _split_result(result: Any) -> tuple[Score, Any]:
    parts = list(result) if isinstance(result, tuple) else [result]
    is_tree = len(parts) > 1 and jax.tree_util.is_tree_node(type(parts[-1]))
    returned = parts.pop() if is_tree else None
    if len(parts) not in (1, 2) or not all(hasattr(x, "real") and jnp.ndim(x) == 0 for x in parts):
        raise TypeError(
            "The loss must return one number, or a mean and its count. After either may come the "
            "variables that it changed."
        )
    return Score(*[*parts, 1][:2]), returned


def _changed_variables(returned: Any, before: dict[str, Any]) -> Carried:
    """Checks the variables that a loss returned, and drops quantized and adapted weights."""
    found = _by_path(returned, lambda node: is_lora(node) or is_quantized(node))
    found = {name: x for name, x in found.items() if not (is_lora(x) or is_quantized(x))}
    if odd := [n for n in found if n not in before or np.shape(found[n]) != np.shape(before[n])]:
        raise ValueError(
            f"The loss returned {list_names(odd)}, but the model has nothing of that path and "
            "shape. Return changed variables at their paths in the model, as in "
            "{'batch_stats': ...}. A loss cannot return metrics."
        )
    return found
