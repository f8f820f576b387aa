"""What `generate` and `chat` share: their options, and one timed answer."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from jax.sharding import Mesh
from typer import Option

from jaxint4.checkpoints.files.source import Source
from jaxint4.cli import options
from jaxint4.cli.console import note, show, show_json
from jaxint4.core.checks import check_count, local_path
from jaxint4.core.trees.activations import with_activations
from jaxint4.data.chat.messages import Message, conversation, from_json
from jaxint4.data.readers.text_files import read_lines
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.generation.generate import generate_tokens
from jaxint4.generation.prefill import LONGEST_BURST
from jaxint4.generation.sampling import Sampler
from jaxint4.models.decoder import Model

MaxNewTokens = Annotated[int, Option(help="The most tokens in one answer.")]


class AnswerOptions(NamedTuple):
    adapter: options.Adapter = None
    temperature: Annotated[float, Option(help="0 takes the likeliest token.")] = 0.0
    top_k: Annotated[int | None, Option(help="Sample from this many likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Nucleus sampling, up to this probability.")] = None
    seed: options.Seed = 0
    system: Annotated[str | None, Option(help="A system message for the chat template.")] = None
    tools: Annotated[
        Path | None, Option(metavar="FILE", help="A JSON list of functions for the model to call.")
    ] = None
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help='Template variables: {"enable_thinking": false}.')
    ] = None
    dtype: options.Dtype = None
    activations: Annotated[
        Literal["int8", "int4"] | None,
        Option(help="Round the quantized layers' inputs. int8 reads prompts faster on a CPU."),
    ] = None
    cache: options.Cache = None
    mesh: options.Mesh = None
    revision: options.Revision = None
    as_json: options.Json = False

    @property
    def opening(self) -> list[Message]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def sampling(self, max_new_tokens: int) -> dict[str, Any]:
        """Checks and returns the arguments for `generate_tokens`."""
        sampler = vars(Sampler(self.temperature, self.top_k, self.top_p))
        check_count(max_new_tokens, "--max-new-tokens", least=0)
        return sampler | {"max_new_tokens": max_new_tokens, "seed": self.seed, "cache": self.cache}

    def template_inputs(self) -> dict[str, Any]:
        """Checks and returns the arguments for `encode_prompt`."""
        tools = "".join(read_lines(local_path(self.tools))) if self.tools else None
        variables = from_json(self.chat_template_kwargs, "--chat-template-kwargs")
        given = conversation([], tools, variables)
        return {"tools": given.tools, "chat_template_kwargs": given.variables}

    def load(self, name: str | Source, mesh: Mesh | None) -> Model:
        model = options.load_model(
            name, self.dtype, adapter=self.adapter, mesh=mesh, revision=self.revision
        )
        # Without --activations, the model keeps the setting in its checkpoint.
        return with_activations(model, self.activations) if self.activations else model


def answer(
    model: Model, tokenizer: Tokenizer, ids: list[int], as_json: bool, sampling: dict[str, Any]
) -> str:
    """Streams the answer, or writes it whole as JSON, and returns it."""
    start, times = time.perf_counter(), []

    def timed() -> Iterator[int]:
        for _, token in generate_tokens(model, tokenizer, [ids], **sampling):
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
