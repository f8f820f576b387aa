"""The `jaxint4` command: one thin module for each subcommand."""

import io
import os
import sys
import warnings

import jax
import typer

from jaxint4.cli import compilation_cache
from jaxint4.cli.commands.chat import chat
from jaxint4.cli.commands.convert import convert
from jaxint4.cli.commands.evaluate import evaluate
from jaxint4.cli.commands.finetune import finetune
from jaxint4.cli.commands.generate import generate
from jaxint4.cli.commands.merge import merge
from jaxint4.cli.commands.preview import preview
from jaxint4.cli.commands.quantize import quantize
from jaxint4.cli.commands.summary import summary
from jaxint4.cli.console import note
from jaxint4.cli.options import with_groups

app = typer.Typer(
    help="Run language models in 4 bits. MODEL is a folder or a Hugging Face hub id.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (quantize, convert, generate, chat, preview, finetune, merge, evaluate, summary):
    app.command()(with_groups(command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape what a pipe's encoding cannot represent
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
    try:
        with compilation_cache.enabled():
            app()
    except Exception as error:
        if os.environ.get("JAXINT4_TRACEBACK") == "1" or (reason := _explained(error)) is None:
            raise
        note("Error: " + " ".join(reason.split()))
        sys.exit(1)


def _explained(error: Exception) -> str | None:
    """The message for an error that a user can cause. Any other is a bug, and gives None."""
    if isinstance(error, MemoryError) or (
        isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
    ):
        return f"There is not enough memory. {str(error)[:300]}"
    return str(error) if isinstance(error, ValueError | TypeError | OSError) else None
