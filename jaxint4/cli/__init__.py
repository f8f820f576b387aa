"""The `jaxint4` command: one thin module for each subcommand."""

import contextlib
import io
import os
import sys
import warnings
from typing import Any, NoReturn

import jax
import typer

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
from jaxint4.core.user_folders import user_folder

app = typer.Typer(
    help="Run language models in 4 bits. MODEL is a folder or a Hugging Face hub id.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (quantize, convert, generate, chat, preview, finetune, merge, evaluate, summary):
    app.command()(command)


def main() -> None:
    _keep_compiled_code()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding must not cost a result
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = _show_warning
    try:
        app()
    except (ValueError, TypeError, OSError) as error:
        _fail(str(error))
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        _fail(f"There is not enough memory. {str(error)[:300]}")


def _fail(reason: str) -> NoReturn:
    note("Error: " + " ".join(reason.split()))
    sys.exit(1)


def _keep_compiled_code() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up already."""
    # Only a job's first process writes the cache, and processes that disagree on a hit can hang.
    is_job = bool(os.environ.get("JAX_COORDINATOR_ADDRESS"))
    if jax.config.jax_compilation_cache_dir is None and not is_job:
        with contextlib.suppress(OSError):
            jax.config.update("jax_compilation_cache_dir", str(user_folder("cache")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # A full disk, or an entry that a kill cut short, only costs the time to compile.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"Warning: {message}")
