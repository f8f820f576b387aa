"""What `generate` and `chat` share: their options, and one timed answer."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from jaxint4.cli.console import note, show, show_json
from jaxint4.core.checks import local_path
from jaxint4.core.trees.activations import with_activations
from jaxint4.data.chat.messages import conversation, from_json
from jaxint4.data.readers.text_files import read_lines
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.generation.decoding import LONGEST_BURST
from jaxint4.generation.generate import generate_tokens
from jaxint4.models.decoder import Model
from jaxint4.ops.attention.cache import CacheType

Cache = Annotated[
    CacheType | None,
    Option(help="The type of the cache of keys and values. By default, the activations'."),
]
Activations = Annotated[
    Literal["int8", "int4"] | None,
    Option(help="Round the quantized layers' inputs. int8 reads prompts faster on a CPU."),
]
ToolsFile = Annotated[
    Path | None, Option(metavar="FILE", help="A JSON list of the functions that it may call.")
]
TemplateKwargs = Annotated[
    str | None, Option(metavar="JSON", help='For the template, as in {"enable_thinking": false}.')
]


def template_inputs(tools: Path | None, variables: str | None) -> dict[str, Any]:
    """Returns those two options, checked, as arguments of `encode_prompt`."""
    listed = "".join(read_lines(local_path(tools))) if tools else None
    given = conversation([], listed, from_json(variables, "--chat-template-kwargs"))
    return {"tools": given.tools, "chat_template_kwargs": given.variables}


def rounding(model: Model, activations: Activations) -> Model:
    """Without the option, the model rounds what its checkpoint says."""
    return model if activations is None else with_activations(model, activations)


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
    # The first steps wait for the compiler, and a small model's tokens come in bursts.
    warm = times[LONGEST_BURST:]
    speed = (len(warm) - 1) / (warm[-1] - warm[0]) if len(warm) > LONGEST_BURST else None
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
