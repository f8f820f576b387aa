"""Arguments that several commands share."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from jaxint4.checkpoints.loading import load
from jaxint4.cli.console import progress_bar
from jaxint4.models.decoder import Model

ModelName = Annotated[str, Argument(metavar="MODEL", help="A folder or a hub id.")]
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


def load_model(name: str, dtype: str | None = None, **options: Any) -> Model:
    with progress_bar(f"Loading {name}") as progress:
        model = load(name, dtype, progress=progress, **options)
    if not isinstance(model, Model):
        raise ValueError(f"{name} holds a plain tree, not a language model.")
    return model
