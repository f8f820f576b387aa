"""Running code that was written for float weights on the fused kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxint4.core.arrays.stand_in import stand_in, tracing
from jaxint4.core.trees.calls import JitTree, as_arguments, check_call, to_jit_tree, unbind
from jaxint4.core.trees.leaves import map_weights
from jaxint4.ops.fuse import state
from jaxint4.ops.fuse.control import CONTROL
from jaxint4.ops.fuse.derivatives import DERIVATIVES
from jaxint4.ops.fuse.kernels import Kernels, Use
from jaxint4.ops.fuse.replay import Replay
from jaxint4.ops.fuse.views import View


def fuse(fn: Callable[..., Any], strict: bool = False) -> Callable[..., Any]:
    """Returns `fn`, able to take quantized and adapted weights without making them dense.

    It is compiled as by `jax.jit`, with every argument that is not an array held static. NNX
    arguments are updated in place, as by `nnx.jit`.

    Args:
        fn: linen, NNX or plain JAX code; or an NNX module, or one of its methods.
        strict: Raise where a use has no fused form. By default that weight is dequantized there,
            with one warning.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxint4 import quantize
        >>> weight = quantize(jnp.array([[15.0], [3.0]]))
        >>> fuse(lambda w, x: w.T @ x)(weight, jnp.ones(2)).tolist()
        [18.0]
    """
    function, bound, keywords = unbind(fn)

    def fused_call(packed: JitTree) -> JitTree:
        return run(function, packed, Kernels(strict))

    compiled = jax.jit(fused_call)

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        arguments = (*bound, *args), keywords | kwargs
        result, changed = compiled(to_jit_tree(arguments)).unpack()
        state.apply(arguments, changed)
        return result

    return fused


def weight_uses(tree: Any, fn: Callable[..., Any], args: Any = ()) -> dict[str, list[Use]]:
    """Lists, by path, what `fuse(fn)(tree, *args)` does with each quantized or adapted weight.

    Nothing is computed, so shapes can stand for arrays. A use within a loop is listed once.
    """
    check_call(fn, tree, args)
    kernels = Kernels(quiet=True)
    jax.eval_shape(
        lambda packed: run(fn, packed, kernels), to_jit_tree(((tree, *as_arguments(args)), {}))
    )
    return kernels.uses


def run(fn: Callable[..., Any], packed: JitTree, kernels: Kernels) -> JitTree:
    """Takes `(args, kwargs)`, and returns the result with the changes to NNX state."""

    def placeholder(path: str, value: Any) -> Any:
        kind, argument, *inner = path.split("/", 2)
        name = inner[0] if inner else argument if kind == "1" else f"argument {argument}"
        return stand_in(value, name) if kernels.takes(name, value) else value

    def on_stand_ins(packed: JitTree) -> JitTree:
        args, kwargs = arguments = map_weights(placeholder, packed.unpack())
        before = state.snapshot(arguments)
        return to_jit_tree((fn(*args, **kwargs), state.changes(arguments, before)))

    with tracing(True):
        jaxpr, shapes = jax.make_jaxpr(on_stand_ins, return_shape=True)(packed)
    replay = Replay(kernels, CONTROL | DERIVATIVES)
    outputs = replay(jaxpr, jax.tree.leaves(packed))
    # A weight that comes back whole stays as it is.
    whole = list(map(replay.whole, outputs, jaxpr.outvars))
    rest = [None if view else value for view, value in zip(whole, outputs, strict=True)]
    pairs = zip(whole, replay.to_arrays(jaxpr, rest, "it is returned"), strict=True)
    returned = jax.tree.unflatten(
        jax.tree.structure(shapes), [view or array for view, array in pairs]
    )
    result, changed = returned.unpack()
    result = map_weights(lambda _, x: replay.weights[x] if isinstance(x, View) else x, result)
    return to_jit_tree((result, state.without_unchanged(changed)))
