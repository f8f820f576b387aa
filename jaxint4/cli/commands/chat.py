"""`jaxint4 chat`."""

import sys

import jax

from jaxint4.checkpoints.files.source import locate
from jaxint4.checkpoints.loading import load_tokenizer
from jaxint4.cli import options
from jaxint4.cli.answer import AnswerOptions, MaxNewTokens, answer
from jaxint4.cli.console import note
from jaxint4.cli.devices import open_mesh
from jaxint4.generation.generate import encode_prompt
from jaxint4.generation.prefill import Memory


def chat(
    name: options.ModelName, *, max_new_tokens: MaxNewTokens = 512, flags: AnswerOptions
) -> None:
    """Hold a conversation, one line per turn. /clear starts again; /exit or Ctrl-D ends it."""
    sampling = flags.sampling(max_new_tokens) | {"memory": Memory()}
    inputs, source = flags.template_inputs(), locate(name, revision=flags.revision)
    tokenizer = load_tokenizer(source, adapter=flags.adapter)
    if tokenizer.chat_template is None:
        raise ValueError(f"{name} has no chat template. Use an instruct model, or `generate`.")
    devices = open_mesh(flags.mesh)
    if jax.process_count() > 1:
        raise ValueError("chat reads one terminal, so it runs in one process. Use `generate`.")
    model, messages = flags.load(source, devices), flags.opening
    while (line := _ask()) != "/exit":
        if line == "/clear":
            messages = flags.opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                ids = encode_prompt(model, tokenizer, asked, **inputs)
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                note(f"{error} /clear starts again.")
                continue
            text = answer(model, tokenizer, ids, flags.as_json, sampling | {"batch": len(asked)})
            messages = [*asked, {"role": "assistant", "content": text}]


def _ask() -> str:
    if sys.stdin.isatty():
        note("> ", end="")
    return (sys.stdin.readline() or "/exit").removeprefix("\ufeff").strip()
