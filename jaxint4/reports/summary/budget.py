"""The memory that running or fine-tuning a model takes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxint4.core.arrays.lora import base_of, is_lora
from jaxint4.core.checks import check_count
from jaxint4.core.trees.quantizing import TABLES
from jaxint4.models.decoder import Model
from jaxint4.ops.attention.cache import CacheType, slots_for
from jaxint4.reports.summary.bits import nbytes


@dataclasses.dataclass(frozen=True)
class Cache:
    """The KV cache, as generation allocates it.

    Attributes:
        context: The tokens in each of `batch` sequences; None if no context was asked about.
        by_type: For each type of cache, its bytes at several context lengths, including `context`.
    """

    dtype: str
    context: int | None
    batch: int
    nbytes: int | None
    by_type: dict[str, dict[int, int]] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Budget:
    """Bytes of arrays, over all devices. Activations and compiled code are not counted.

    Attributes:
        weights: All but the embeddings and the adapters.
        embeddings: The embedding and the output head.
        gradients: Of the adapters.
        optimizer: Its state for the adapters.
        inference: Weights, embeddings, adapters and any cache.
        training: All but the cache; None without adapters.
    """

    weights: int
    embeddings: int
    adapters: int
    gradients: int
    optimizer: int
    cache: Cache | None
    inference: int
    training: int | None


def is_table(name: str) -> bool:
    return name.rpartition("/")[2] in TABLES


def budget(weights: Mapping[str, Any], cache: Cache | None, optimizer: Any) -> Budget:
    bases = {name: nbytes(base_of(weight)) for name, weight in weights.items()}
    embeddings = sum(size for name, size in bases.items() if is_table(name))
    factors = [factor for w in weights.values() if is_lora(w) for factor in (w.a, w.b)]
    trained = [jax.ShapeDtypeStruct(factor.shape, np.float32) for factor in factors]
    gradients = nbytes(trained)
    if optimizer is None:
        state = 2 * gradients  # Adam's moments
    elif not hasattr(optimizer, "init"):
        raise TypeError("optimizer must be an Optax optimizer, such as optax.adamw(2e-4).")
    elif not factors:
        raise ValueError("An optimizer's state is for adapters: give rank=, or call add_lora.")
    else:
        state = nbytes(jax.eval_shape(optimizer.init, trained))
    held = sum(bases.values()) + nbytes(factors)
    return Budget(
        weights=sum(bases.values()) - embeddings,
        embeddings=embeddings,
        adapters=nbytes(factors),
        gradients=gradients,
        optimizer=state,
        cache=cache,
        inference=held + (cache.nbytes or 0 if cache else 0),
        training=held + gradients + state if factors else None,
    )


def cache_of(model: Model, context: int | None, batch: int, dtype: CacheType | None) -> Cache:
    longest = model.config.context
    contexts = {2**power for power in range(9, longest.bit_length())} | {longest}
    if context is not None:
        check_count(context, "context", least=1)
        model.check_length(context, "The context asked for")
        contexts.add(context)
    chosen = dtype or model.dtype.name
    half = () if "float16" in chosen else ("bfloat16",)
    by_type = {
        kind: {
            size: model.cache_bytes(batch, slots_for(size, batch, longest), kind)
            for size in sorted(contexts)
        }
        for kind in (chosen, *half, "int8")
    }
    return Cache(chosen, context, batch, by_type[chosen][context] if context else None, by_type)
