import contextlib
import io
import sys

import pytest

from jaxint4 import cli


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command in this process; returns its status, stdout and stderr."""
    monkeypatch.setattr(cli.compilation_cache, "enabled", contextlib.nullcontext)

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["jaxint4", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run
