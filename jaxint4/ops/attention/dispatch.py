"""Which kernel runs attention on one device.

A kernel is a module with `choose`, which reads only shapes and types and returns a `Choice`, and
with `attend`, `attend_cached` or both, for the cases that `choose` accepts.
"""

import functools
import importlib
from types import ModuleType

import jax.numpy as jnp
from jax import Array, lax

from jaxint4.core.platform import default_platform
from jaxint4.core.slow import warn_once
from jaxint4.ops.attention import xla
from jaxint4.ops.attention.cache import RING_MARGIN, LayerCache, is_ring
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.choice import Choice

_LOWERED_FOR = {"cpu": "cpu", "gpu": "cuda"}  # the names that `lax.platform_dependent` takes


def choose(q: Array, seen: LayerCache | Array | None, config: Attention) -> Choice:
    """Returns the kernel for these queries on the default device, and why.

    Args:
        seen: The KV cache, or without one, the segments of packed rows if there are any.
    """
    if (platform := default_platform()) not in _LOWERED_FOR:
        return Choice("xla", f"there is no fused attention kernel for {platform}")
    if config.has_sinks:
        return Choice("xla", "no fused attention kernel takes sinks", fallback=True)
    return _kernel(platform).choose(q, seen, config)


def attend(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    segments: Array | None,
    config: Attention,
    sinks: Array | None = None,
) -> Array:
    q, k = config.rope(q, positions), config.rope(k, positions)
    if (name := _chosen(q, segments, config)) == "xla":
        return xla.attend(q, k, v, segments, config, sinks)
    return _kernel(name).attend(q, k, v, segments, config)


def attend_cached(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    cache: LayerCache,
    config: Attention,
    sinks: Array | None = None,
) -> tuple[Array, LayerCache]:
    if is_ring(cache, config) and q.shape[1] > RING_MARGIN:
        # All at once, the last tokens would overwrite keys that the first have yet to read.
        results = []
        for start in range(0, q.shape[1], RING_MARGIN):
            chunk = [a[:, start : start + RING_MARGIN] for a in (q, k, v, positions)]
            mixed, cache = attend_cached(
                chunk[0], chunk[1], chunk[2], chunk[3], cache, config, sinks
            )
            results.append(mixed)
        return jnp.concatenate(results, 1), cache
    name, portable = _chosen(q, cache, config), functools.partial(xla.attend_cached, config=config)
    if name == "xla":
        return portable(q, k, v, positions, cache, sinks=sinks)
    fused = {_LOWERED_FOR[name]: functools.partial(_kernel(name).attend_cached, config=config)}
    return lax.platform_dependent(q, k, v, positions, cache, **fused, default=portable)


def _chosen(q: Array, seen: LayerCache | Array | None, config: Attention) -> str:
    if (choice := choose(q, seen, config)).fallback:
        warn_once(choice.reason)
    return choice.implementation


def _kernel(name: str) -> ModuleType:
    # Imported on first use: LLVM and Pallas each add to start-up, and a process needs only one.
    return importlib.import_module(f"jaxint4.ops.attention.{name}")
