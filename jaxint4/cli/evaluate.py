"""`jaxint4 evaluate`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxint4.checkpoints.loading import load_tokenizer
from jaxint4.cli import options
from jaxint4.cli.answer import Cache
from jaxint4.cli.console import progress_bar, show, show_json
from jaxint4.cli.devices import MeshSizes, open_mesh
from jaxint4.cli.questions import check_prompts, holds_rows, read_table
from jaxint4.data import windows
from jaxint4.data.readers import ROW_SUFFIXES
from jaxint4.reports import evaluation
from jaxint4.reports.answers import exact_match
from jaxint4.reports.evaluation_text import as_text


def evaluate(
    name: options.ModelName,
    paths: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Text, or prompts and answers as CSV, TSV or JSON Lines."),
    ],
    reference: Annotated[str | None, Option(help="A model to compare with.")] = None,
    window: Annotated[int, Option(min=2, help="Tokens scored together.")] = evaluation.WINDOW,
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
    as_json: options.Json = False,
) -> None:
    """Measure perplexity, the distance from a reference model, and exact-match accuracy."""
    tokenizer, columns = load_tokenizer(name), (prompt_column, completion_column)
    tables = {path for path in paths if not as_plain and holds_rows(path, any(columns))}
    if not tables and (any(columns) or max_prompts or max_new_tokens):
        raise ValueError(f"No file holds prompts: their names end in {', '.join(ROW_SUFFIXES)}.")
    files = {
        path: read_table(path, columns, max_prompts, tokenizer)
        if path in tables
        else (windows.open_text(path), [])
        for path in paths
    }
    if reference is not None:
        other = load_tokenizer(reference)
        for text, _ in files.values():
            windows.check_same_tokens(tokenizer, other, text)
    devices = open_mesh(mesh)
    model = options.load_model(name, dtype, adapter=adapter, mesh=devices)
    original = None if reference is None else options.load_model(reference, dtype, mesh=devices)
    for _, questions in files.values():
        check_prompts(questions, evaluation.check_models(model, original), tokenizer)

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
