"""Trains adapters on an NF4 model of Llama-3 8B's shape, with random weights."""

import statistics
from collections.abc import Callable

import jax
import numpy as np
import optax

import jaxint4 as j4
from benchmarks.accelerator.model import LLAMA_8B, random_model
from jaxint4.models.config import Config

STEPS = 10


def prepare(job: tuple[int, bool], config: Config = LLAMA_8B) -> Callable[[], dict[str, float]]:
    """Takes a count of tokens, and whether to recompute activations.

    It trains at once, since the first step's compiling is one of the figures.
    """
    (tokens, remat), model = job, j4.add_lora(random_model(j4.NF4, config))
    trainer = j4.Trainer(model, optax.adamw(2e-4), remat=remat, progress=False)
    trainer.fit(list(np.random.default_rng(0).integers(config.vocab, size=(STEPS, 1, tokens))))
    first, *rest = (record["seconds"] for record in trainer.history if "seconds" in record)
    result = {
        "first_step_seconds": round(first, 1),
        "tokens_per_second": round(tokens / statistics.median(rest)),
    }
    if memory := jax.local_devices()[0].memory_stats():
        result["peak_gb"] = round(memory["peak_bytes_in_use"] / 1e9, 2)
    return lambda: result
