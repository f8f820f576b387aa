"""`jaxint4 evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxint4.checkpoints.loading import load_tokenizer
from jaxint4.cli import options
from jaxint4.cli.console import progress_bar, show, show_json
from jaxint4.cli.devices import MeshSizes, open_mesh
from jaxint4.models.tokenizer import Tokenizer
from jaxint4.reports import evaluation
from jaxint4.reports.text import table

_COLUMNS = {
    "tokens": ",",
    "perplexity": ".3f",
    "reference_perplexity": ".3f",
    "kl": ".4f",
    "top1_agreement": ".1%",
}


def evaluate(
    name: options.ModelName,
    paths: Annotated[list[Path], Argument(metavar="FILE...", help="UTF-8 text.")],
    reference: Annotated[str | None, Option(help="A model to compare with.")] = None,
    window: Annotated[int, Option(min=2, help="Tokens scored together.")] = evaluation.WINDOW,
    max_tokens: Annotated[int | None, Option(min=2, help="Score this many of each file.")] = None,
    dtype: options.Dtype = None,
    mesh: MeshSizes = None,
    as_json: options.Json = False,
) -> None:
    """Measure perplexity on each file, and the distance from a reference model."""
    tokenizer = load_tokenizer(name)
    texts = {path: encode_file(path, tokenizer)[:max_tokens] for path in paths}
    if reference is not None:
        other = load_tokenizer(reference)
        if any(encode_file(path, other)[:max_tokens] != ids for path, ids in texts.items()):
            raise ValueError(f"{name} and {reference} have different tokenizers.")
    devices = open_mesh(mesh)
    model = options.load_model(name, dtype, mesh=devices)
    original = None if reference is None else options.load_model(reference, dtype, mesh=devices)

    results = {}
    for path, ids in texts.items():
        with progress_bar(f"Scoring {path}") as progress:
            scores = evaluation.evaluate(model, ids, original, window=window, progress=progress)
        results[str(path)] = vars(scores)
    if as_json:
        return show_json([{"file": file} | scores for file, scores in results.items()])
    columns = list(_COLUMNS)[: 2 if reference is None else None]
    rows = [
        [file, *(format(row[c], _COLUMNS[c]) for c in columns)] for file, row in results.items()
    ]
    show(table([["file", *columns], *rows]))


def encode_file(path: Path, tokenizer: Tokenizer) -> list[int]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    if len(ids := tokenizer.encode(text)) < 2:
        raise ValueError(f"{path} has fewer than two tokens, so there is nothing to predict.")
    return ids
