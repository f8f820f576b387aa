"""`jaxint4 generate`."""

from typing import Annotated

from typer import Argument, Option

from jaxint4.cli import options
from jaxint4.cli.answer import AnswerOptions, MaxNewTokens, answer
from jaxint4.cli.devices import open_mesh
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.generation.generate import encode_prompt


def generate(
    name: options.ModelName,
    prompt: Annotated[str, Argument(metavar="PROMPT")],
    *,
    max_new_tokens: MaxNewTokens = 256,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no template.")] = False,
    flags: AnswerOptions,
) -> None:
    """Stream the answer to one prompt."""
    sampling = flags.sampling(max_new_tokens)
    if raw and flags.opening:
        raise ValueError("--system needs the chat template, which --raw leaves out.")
    inputs, model = flags.template_inputs(), flags.load(name, open_mesh(flags.mesh))
    tokenizer = Tokenizer(model.files)
    asked = [*flags.opening, {"role": "user", "content": prompt}] if flags.opening else prompt
    ids = encode_prompt(model, tokenizer, asked, chat=False if raw else None, **inputs)
    answer(model, tokenizer, ids, flags.as_json, sampling)
