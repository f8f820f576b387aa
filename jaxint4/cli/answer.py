"""One timed answer, for `generate` and `chat`."""

import time
from collections.abc import Iterator
from typing import Any

from jaxint4.cli.console import note, show, show_json
from jaxint4.models.decoder import Model
from jaxint4.models.generation import generate_tokens
from jaxint4.models.tokenizer import Tokenizer


def answer(
    model: Model, tokenizer: Tokenizer, ids: list[int], as_json: bool, **options: Any
) -> str:
    """Streams the answer, or writes it whole as JSON, and returns it."""
    start, times = time.perf_counter(), []

    def timed() -> Iterator[int]:
        for _, token in generate_tokens(model, tokenizer, [ids], **options):
            times.append(time.perf_counter() - start)
            yield token

    text = ""
    for chunk in tokenizer.decode_stream(timed(), ids):
        text += chunk
        if not as_json:
            show(chunk, end="")
    # The second token waits for the compiler, and the third is computed meanwhile.
    speed = (len(times) - 3) / (times[-1] - times[2]) if len(times) > 8 else None
    if as_json:
        counts = {"prompt_tokens": len(ids), "new_tokens": len(times)}
        first = times[0] if times else None
        show_json(
            {"text": text, **counts, "first_token_seconds": first, "tokens_per_second": speed}
        )
    else:
        show("")
        note(f"{len(times)} tokens" + (f", {speed:.1f} per second" if speed else ""))
    return text
