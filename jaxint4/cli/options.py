"""The arguments that several commands share, and their checks."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Argument, Option

from jaxint4.checkpoints.files.source import Source
from jaxint4.checkpoints.folder import check_apart, check_destination
from jaxint4.checkpoints.loading import load
from jaxint4.checkpoints.saving import LAYOUTS
from jaxint4.cli.console import progress_bar
from jaxint4.data.examples import MAX_LENGTH
from jaxint4.models.decoder import Model
from jaxint4.models.families import parse_config
from jaxint4.models.files import Files
from jaxint4.ops.attention.cache import CacheType

ModelName = Annotated[str, Argument(metavar="MODEL", help="A folder or a hub id.")]
Revision = Annotated[str | None, Option(help="MODEL's branch, tag or commit on the hub.")]
DataFile = Annotated[
    Path, Argument(metavar="DATA", help="JSON Lines, JSON, CSV, Parquet or plain text.")
]
Out = Annotated[Path, Argument(metavar="OUT", help="The folder to write.")]
Layout = Annotated[str, Option(help=f"One of {', '.join(LAYOUTS)}.")]
Force = Annotated[bool, Option("--force", help="Replace a checkpoint in OUT.")]
Mesh = Annotated[
    str | None, Option(metavar="data=N,model=N", help="Shard the model over several devices.")
]
Json = Annotated[bool, Option("--json", help="Write the result as JSON.")]
FloatType = Literal["float32", "bfloat16", "float16"]
Dtype = Annotated[
    FloatType | None,
    Option(help="The activations' type. By default float32 on a CPU, else the weights'."),
]
Seed = Annotated[int, Option(min=-(2**63), max=2**63 - 1, help="Equal seeds give equal samples.")]
Cache = Annotated[
    CacheType | None, Option(help="The KV cache's type. By default, the activations'.")
]
Adapter = Annotated[str | None, Option(metavar="DIR", help="An adapter to put on MODEL.")]
MaxLength = Annotated[
    int | None, Option(min=2, help="The most tokens in one example; by default 1,024.")
]


class Columns(NamedTuple):
    prompt_column: Annotated[str | None, Option(help="The column or field of the prompts.")] = None
    completion_column: Annotated[str | None, Option(help="The column of their answers.")] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expands each `NamedTuple` parameter, such as `Columns`, into one Typer option per field."""
    groups, flat = {}, list[inspect.Parameter]()
    for name, parameter in inspect.signature(command).parameters.items():
        if hasattr(parameter.annotation, "_fields"):
            groups[name] = parameter.annotation
            flat += inspect.signature(parameter.annotation).parameters.values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def run(**given: Any) -> None:
        grouped = {name: group(*map(given.pop, group._fields)) for name, group in groups.items()}
        command(**given, **grouped)

    run.__annotations__ = {x.name: x.annotation for x in flat}
    run.__signature__ = inspect.Signature([x.replace(kind=x.KEYWORD_ONLY) for x in flat])  # type: ignore[attr-defined]
    return run


def check_out(out: Path, force: bool, *inputs: Source | None) -> None:
    """Raises if a save to `out` would be refused, or would replace one of the inputs."""
    for source in filter(None, inputs):
        check_apart(out, source.folder)
    check_destination(out, force)


def load_model(name: str | Source, dtype: str | None = None, **options: Any) -> Model:
    """`load`, with a progress bar."""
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
