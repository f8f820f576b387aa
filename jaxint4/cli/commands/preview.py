"""`jaxint4 preview`."""

import os
import sys
from typing import Annotated

from typer import Option

from jaxint4.checkpoints.files.source import locate
from jaxint4.checkpoints.loading import load_files
from jaxint4.cli import options
from jaxint4.cli.console import show, show_json
from jaxint4.data.examples import read_examples
from jaxint4.data.tokenizer import Tokenizer
from jaxint4.reports.preview import CLOSE, OPEN, marked, parts_of
from jaxint4.reports.text import printable

_EXAMPLES_PER_ROW = 8  # shown, on average: a whole book is one row, of many examples


def preview(
    name: options.ModelName,
    data: options.DataFile,
    columns: options.Columns,
    rows: Annotated[int, Option(min=0, help="How many rows to show. All are checked.")] = 3,
    max_length: options.MaxLength = None,
    revision: options.Revision = None,
    as_json: options.Json = False,
) -> None:
    """Show rows as the model will see them, with the learned part marked. Reads no weights."""
    files = load_files(locate(name, revision=revision))
    tokenizer, limit = Tokenizer(files), options.length_limit(files, max_length)
    examples = read_examples(data, tokenizer, *columns, max_length=limit)
    first = list(dict.fromkeys(examples.places))[:rows]
    shown = [pair for pair in zip(examples.places, examples, strict=True) if pair[0] in first]
    del shown[_EXAMPLES_PER_ROW * len(first) :]
    totals = {
        "examples": len(examples),
        "tokens": sum(len(example.tokens) for example in examples),
        "learned": sum(int(example.mask.sum()) for example in examples),
        "cut": examples.cut,
        "dropped": examples.dropped,
    }
    if as_json:
        listed = [
            {
                "place": place,
                "parts": [{"text": x, "learned": y} for x, y in parts_of(example, tokenizer)],
                "tokens": example.tokens.tolist(),
                "mask": example.mask.tolist(),
            }
            for place, example in shown
        ]
        return show_json(totals | {"shown": listed})
    color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for place, example in shown:
        counts = f"{len(example.tokens):,} tokens, {example.mask.sum():,} learned"
        print(f"--- {printable(place, one_line=True)}: {counts}")
        print(marked(parts_of(example, tokenizer), color), end="\n\n")
    show(
        "{examples:,} examples, {tokens:,} tokens, {learned:,} learned; {cut:,} cut, {dropped:,} "
        "dropped".format(**totals)
        + f". The learned part is in {OPEN}brackets{CLOSE}."
    )
