"""`jaxint4 chat`."""

import sys

import jax

from jaxint4.checkpoints.files.source import locate
from jaxint4.checkpoints.loading import load_tokenizer
from jaxint4.cli import options
from jaxint4.cli.answer import (
    Activations,
    Cache,
    TemplateKwargs,
    ToolsFile,
    answer,
    rounding,
    template_inputs,
)
from jaxint4.cli.console import note
from jaxint4.cli.devices import MeshSizes, open_mesh
from jaxint4.core.checks import check_count
from jaxint4.generation.generate import encode_prompt
from jaxint4.generation.prefill import Memory
from jaxint4.generation.sampling import Sampler


def chat(
    name: options.ModelName,
    adapter: options.Adapter = None,
    max_new_tokens: options.MaxNewTokens = 512,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = 0,
    system: options.System = None,
    tools: ToolsFile = None,
    chat_template_kwargs: TemplateKwargs = None,
    dtype: options.Dtype = None,
    activations: Activations = None,
    cache: Cache = None,
    mesh: MeshSizes = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Hold a conversation, one line a turn. /clear starts again; /exit or Ctrl-D ends it."""
    settings = vars(Sampler(temperature, top_k, top_p)) | {"seed": seed, "cache": cache}
    check_count(max_new_tokens, "--max-new-tokens", least=0)
    inputs, source = template_inputs(tools, chat_template_kwargs), locate(name, revision=revision)
    tokenizer = load_tokenizer(source, adapter=adapter)
    if tokenizer.chat_template is None:
        raise ValueError(f"{name} has no chat template. Use an instruct model, or `generate`.")
    devices = open_mesh(mesh)
    if jax.process_count() > 1:
        raise ValueError("chat reads one terminal, so it runs in one process. Use `generate`.")
    model = rounding(options.load_model(source, dtype, adapter=adapter, mesh=devices), activations)
    settings["memory"] = Memory()
    messages = opening = [] if system is None else [{"role": "system", "content": system}]
    while (line := _ask()) != "/exit":
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                ids = encode_prompt(model, tokenizer, asked, **inputs)
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                note(f"{error} /clear starts again.")
                continue
            turn = {"max_new_tokens": max_new_tokens, "batch": len(asked)}
            text = answer(model, tokenizer, ids, as_json, **turn, **settings)
            messages = [*asked, {"role": "assistant", "content": text}]


def _ask() -> str:
    if sys.stdin.isatty():
        note("> ", end="")
    return (sys.stdin.readline() or "/exit").removeprefix("\ufeff").strip()
