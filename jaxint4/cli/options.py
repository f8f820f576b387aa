"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from jaxint4.checkpoints.files.source import Source
from jaxint4.checkpoints.loading import load
from jaxint4.cli.console import progress_bar
from jaxint4.data.examples import MAX_LENGTH
from jaxint4.models.decoder import Model
from jaxint4.models.families import parse_config
from jaxint4.models.files import Files

ModelName = Annotated[str, Argument(metavar="MODEL", help="A folder or a hub id.")]
Revision = Annotated[str | None, Option(help="MODEL's branch, tag or commit on the hub.")]
DataFile = Annotated[
    Path, Argument(metavar="DATA", help="JSON Lines, JSON, CSV, Parquet or plain text.")
]
Json = Annotated[bool, Option("--json", help="Write the result as JSON.")]
FloatType = Literal["float32", "bfloat16", "float16"]
Dtype = Annotated[
    FloatType | None,
    Option(help="The activations' type. By default float32 on a CPU, else the weights'."),
]
MaxNewTokens = Annotated[int, Option(help="The most tokens in one answer.")]
Temperature = Annotated[float, Option(help="0 takes the likeliest token.")]
TopK = Annotated[int | None, Option(help="Sample from this many of the likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample from the likeliest tokens up to this mass.")]
Seed = Annotated[int, Option(min=-(2**63), max=2**63 - 1, help="Equal seeds give equal samples.")]
System = Annotated[str | None, Option(help="A system message for the chat template.")]
Adapter = Annotated[str | None, Option(metavar="DIR", help="An adapter to put on MODEL.")]
PromptColumn = Annotated[str | None, Option(help="The column or field that holds prompts.")]
CompletionColumn = Annotated[str | None, Option(help="The one that holds their answers.")]
MaxLength = Annotated[
    int | None, Option(min=2, help="The most tokens in one example; by default 1,024.")
]


def load_model(name: str | Source, dtype: str | None = None, **options: Any) -> Model:
    with progress_bar(f"Loading {name}") as progress:
        model = load(name, dtype, progress=progress, **options)
    if not isinstance(model, Model):
        raise ValueError(f"{name} holds a plain tree, not a language model.")
    return model


def context_of(files: Files) -> int:
    if "config.json" not in files.names:
        raise FileNotFoundError("The model's folder has no config.json.")
    return parse_config(files.json("config.json")).context


def length_limit(files: Files, asked: int | None) -> int:
    """The longest example to keep, for the model that these files describe."""
    context = context_of(files)
    if asked and asked > context:
        raise ValueError(f"--max-length is {asked}, but the model's context holds {context}.")
    return asked or min(MAX_LENGTH, context)
