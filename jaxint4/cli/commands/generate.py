"""`jaxint4 generate`."""

from typing import Annotated

from typer import Argument, Option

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
from jaxint4.cli.devices import MeshSizes, open_mesh
from jaxint4.core.checks import check_count
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.generation.generate import Prompt, encode_prompt
from jaxint4.generation.sampling import Sampler


def generate(
    name: options.ModelName,
    prompt: Annotated[str, Argument(metavar="PROMPT")],
    adapter: options.Adapter = None,
    max_new_tokens: options.MaxNewTokens = 256,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = 0,
    system: options.System = None,
    tools: ToolsFile = None,
    chat_template_kwargs: TemplateKwargs = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no template.")] = False,
    dtype: options.Dtype = None,
    activations: Activations = None,
    cache: Cache = None,
    mesh: MeshSizes = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Stream the answer to one prompt."""
    settings = vars(Sampler(temperature, top_k, top_p)) | {"seed": seed, "cache": cache}
    check_count(max_new_tokens, "--max-new-tokens", least=0)
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw leaves out.")
    inputs = template_inputs(tools, chat_template_kwargs)
    model = options.load_model(
        name, dtype, adapter=adapter, mesh=open_mesh(mesh), revision=revision
    )
    model = rounding(model, activations)
    tokenizer = Tokenizer(model.files)
    asked: Prompt = prompt
    if system is not None:
        asked = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    ids = encode_prompt(model, tokenizer, asked, chat=False if raw else None, **inputs)
    answer(model, tokenizer, ids, as_json, max_new_tokens=max_new_tokens, **settings)
