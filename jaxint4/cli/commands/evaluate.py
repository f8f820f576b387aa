"""`jaxint4 evaluate`."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxint4.checkpoints.files.source import locate
from jaxint4.checkpoints.loading import load_files, load_tokenizer
from jaxint4.cli import options
from jaxint4.cli.answer import Cache
from jaxint4.cli.console import progress_bar, show, show_json
from jaxint4.cli.devices import MeshSizes, open_mesh
from jaxint4.core.checks import local_path
from jaxint4.data.columns import chosen_columns
from jaxint4.data.examples import Examples, encode_rows
from jaxint4.data.readers import ROW_SUFFIXES, holds_rows, iter_rows
from jaxint4.data.rows import Row
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.data.windows import Text, check_same_tokens, open_text
from jaxint4.reports.evaluation import api as evaluation
from jaxint4.reports.evaluation.answers import exact_match
from jaxint4.reports.evaluation.inputs import row_limit, sample_of, scored_rows
from jaxint4.reports.evaluation.questions import Question, answerable, questions_in
from jaxint4.reports.evaluation.text import as_text


def evaluate(
    name: options.ModelName,
    paths: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Text, or rows as `finetune` takes them."),
    ],
    reference: Annotated[str | None, Option(help="A model to compare with.")] = None,
    window: Annotated[
        int | None, Option(min=2, help="Tokens scored together; by default 512, or 1,024 of a row.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=2, help="Score this many of each file.")] = None,
    passages: Annotated[int, Option(min=0, help="The worst ones to show for each file.")] = 3,
    prompt_column: options.PromptColumn = None,
    completion_column: options.CompletionColumn = None,
    max_prompts: Annotated[int | None, Option(min=1, help="Read this many rows of each.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="By default, 24 more than the longest right answer.")
    ] = None,
    as_plain: Annotated[
        bool, Option("--as-text", help="Score CSV and JSON files as plain text.")
    ] = False,
    adapter: options.Adapter = None,
    cache: Cache = None,
    dtype: options.Dtype = None,
    mesh: MeshSizes = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Measure perplexity, the distance from a reference model, and exact-match accuracy."""
    source, columns = locate(name, revision=revision), (prompt_column, completion_column)
    tokenizer, chosen = Tokenizer(own := load_files(source, adapter)), chosen_columns(*columns)
    tables = {path for path in paths if not as_plain and holds_rows(local_path(path), chosen)}
    if not tables and (chosen or max_prompts or max_new_tokens):
        raise ValueError(f"No file holds prompts: their names end in {', '.join(ROW_SUFFIXES)}.")

    def rows(path: Path) -> Iterator[Row]:
        return scored_rows(itertools.islice(iter_rows(path, *columns), max_prompts), tokenizer)

    def read(path: Path) -> tuple[Text | Examples, list[Question]]:
        if path not in tables:
            return open_text(path), []
        limit = row_limit(window, options.context_of(own))
        try:
            questions = questions_in(rows(path), tokenizer)
            return encode_rows(rows(path), tokenizer, limit, max_tokens), questions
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
            {
                "file": file,
                **dataclasses.asdict(scores),
                "accuracy": found and dataclasses.asdict(found),
            }
            for file, (scores, found) in results.items()
        ]
    )
