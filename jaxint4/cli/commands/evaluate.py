"""`jaxint4 evaluate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxint4.checkpoints.files.source import locate
from jaxint4.checkpoints.loading import load_files, load_tokenizer
from jaxint4.cli import options
from jaxint4.cli.console import progress_bar, show, show_json
from jaxint4.cli.devices import open_mesh
from jaxint4.core.checks import local_path
from jaxint4.data.columns import chosen_columns
from jaxint4.data.examples import Examples
from jaxint4.data.readers import ROW_SUFFIXES, holds_rows
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.data.windows import Text, check_same_tokens, open_text
from jaxint4.reports.evaluation import api as evaluation
from jaxint4.reports.evaluation.answers import exact_match
from jaxint4.reports.evaluation.inputs import row_limit, sample_of
from jaxint4.reports.evaluation.questions import Question, answerable, read_table
from jaxint4.reports.evaluation.text import as_text


def evaluate(
    name: options.ModelName,
    paths: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Text, or rows as `finetune` takes them."),
    ],
    *,
    reference: Annotated[str | None, Option(help="A model to compare with.")] = None,
    window: Annotated[
        int | None, Option(min=2, help="Tokens scored together; by default 512, or 1,024 of a row.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=2, help="Score this many of each file.")] = None,
    passages: Annotated[int, Option(min=0, help="Worst passages to show per file.")] = 3,
    columns: options.Columns,
    max_prompts: Annotated[int | None, Option(min=1, help="Read this many rows of each.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="By default, 24 more than the longest right answer.")
    ] = None,
    as_plain: Annotated[
        bool, Option("--as-text", help="Score CSV and JSON files as plain text.")
    ] = False,
    adapter: options.Adapter = None,
    cache: options.Cache = None,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Measure perplexity, the distance from a reference model, and exact-match accuracy."""
    source = locate(name, revision=revision)
    tokenizer, chosen = Tokenizer(own := load_files(source, adapter)), chosen_columns(*columns)
    tables = {path for path in paths if not as_plain and holds_rows(local_path(path), chosen)}
    if not tables and (chosen or max_prompts or max_new_tokens):
        raise ValueError(f"No file holds prompts: their names end in {', '.join(ROW_SUFFIXES)}.")

    def read(path: Path) -> tuple[Text | Examples, list[Question]]:
        if path not in tables:
            return open_text(path), []
        limit = row_limit(window, options.context_of(own))
        try:
            return read_table(path, tokenizer, limit, columns, max_prompts, max_tokens)
        except ValueError as error:
            raise ValueError(f"{error} Or score the file as it stands, with --as-text.") from error

    files = {path: read(path) for path in paths}
    if reference is not None:
        other = load_tokenizer(reference)
        for data, _ in files.values():
            check_same_tokens(tokenizer, other, sample_of(data, tokenizer))
    devices = open_mesh(mesh)
    model = options.load_model(source, dtype, adapter=adapter, mesh=devices)
    original = None if reference is None else options.load_model(reference, dtype, mesh=devices)
    models = evaluation.check_models(model, original)
    files = {path: (x, answerable(asked, models, tokenizer)) for path, (x, asked) in files.items()}

    results = {}
    sizes: dict[str, Any] = {"window": window, "max_tokens": max_tokens, "passages": passages}
    for path, (text, questions) in files.items():
        with progress_bar(f"Scoring {path}") as progress:
            scores = evaluation.evaluate(
                model, text, original, **sizes, cache=cache, progress=progress
            )
        accuracy = None
        if questions:
            _, prompts, answers = zip(*questions, strict=True)
            with progress_bar(f"Answering {path}") as progress:
                limits: dict[str, Any] = {"max_new_tokens": max_new_tokens, "cache": cache}
                accuracy = exact_match(
                    model, prompts, answers, original, **limits, progress=progress
                )
        results[str(path)] = scores, accuracy
    if not as_json:
        return show(as_text(results, passages))
    show_json(
        [
            {"file": file, **asdict(scores), "accuracy": accuracy and asdict(accuracy)}
            for file, (scores, accuracy) in results.items()
        ]
    )
