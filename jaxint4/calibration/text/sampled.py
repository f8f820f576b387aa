"""Calibration text that a model writes itself."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxint4.calibration.text import openings
from jaxint4.core.progress import Progress
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.generation.decoding import decode
from jaxint4.generation.sampling import Sampler
from jaxint4.models.decoder import Model

_CACHE_BYTES = 1_000_000_000
_MOST_ROWS = 128


def write_text(
    model: Model,
    windows: int,
    length: int,
    *,
    prompts: Sequence[Sequence[int]] | None = None,
    temperature: float = 1.0,
    seed: int = 0,
    progress: Progress | None = None,
) -> np.ndarray:
    """Returns int32[windows, length]: prompts, each continued by sampling from the model.

    Args:
        prompts: Token ids, used in turn. By default prose, code, mathematics, languages and chat.
        progress: Called with the count of steps taken so far, and their total.
    """
    model = dataclasses.replace(model, dtype=np.dtype(jnp.bfloat16))
    prompts = default_prompts(model, seed) if prompts is None else prompts
    starts = [list(p[: length // 2]) for p in itertools.islice(itertools.cycle(prompts), windows)]
    batches = -(-windows // _batch_size(model, length))
    size, steps = -(-windows // batches), length - min(map(len, starts))

    rows = []
    for batch in range(batches):
        # The last batch is filled up, so that one shape compiles.
        chosen = [starts[(batch * size + row) % windows] for row in range(size)]
        key, written = jax.random.fold_in(jax.random.key(seed), batch), []
        # A row with a longer prompt runs past the cache's end, but only after its last kept token.
        for tokens in decode(model, chosen, steps, Sampler(temperature), key, slots=length):
            written.append(tokens)
            if progress:
                progress(batch * steps + len(written), batches * steps)
        rows += [[*a, *b][:length] for a, b in zip(chosen, np.transpose(written), strict=True)]
    return np.array(rows[:windows], np.int32)


def default_prompts(model: Model, seed: int = 0) -> list[list[int]]:
    """Returns the openings, ordered so that any run of them holds each kind in proportion."""
    random = np.random.default_rng(seed)
    if not model.files.has_tokenizer:
        return random.integers(model.config.vocab, size=(_MOST_ROWS, 1)).tolist()
    tokenizer = Tokenizer(model.files)

    def ask(request: str) -> list[int]:
        if tokenizer.chat_template is None:
            return tokenizer.encode_start(f"User: {request}\nAssistant:")
        return tokenizer.encode_chat([{"role": "user", "content": request}])

    texts = openings.PROSE, openings.CODE, openings.MATHEMATICS, openings.LANGUAGES
    kinds = [
        *(list(map(tokenizer.encode_start, kind)) for kind in texts),
        [*map(ask, openings.REQUESTS)],
    ]
    placed = [
        ((place + 0.5) / len(kind), ids)
        for kind in kinds
        for place, ids in zip(random.permutation(len(kind)), kind, strict=True)
    ]
    return [ids for _, ids in sorted(placed) if ids]


def _batch_size(model: Model, length: int) -> int:
    return max(1, min(_MOST_ROWS, _CACHE_BYTES // model.cache_bytes(1, length)))
