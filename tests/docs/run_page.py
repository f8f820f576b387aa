"""Runs a page's Python blocks and `jaxint4` commands in order, in the current folder."""

import io
import re
import shlex
import sys
from importlib.metadata import entry_points
from pathlib import Path

BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_command(words):
    print("$", *words, flush=True)
    sys.argv, sys.stdin = words, io.StringIO("Hello\n")
    try:
        entry_points(group="console_scripts")["jaxint4"].load()()
    except SystemExit as exit:
        if exit.code:
            raise


def run_page(page):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, source = block.groups()
        if language == "python":
            # Blank lines first, so that a traceback gives the line in the page.
            above = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(above + source, page, "exec"), names)
            continue
        for line in source.replace("\\\n", " ").splitlines():
            if line.startswith("jaxint4 "):
                run_command(shlex.split(line, comments=True))


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
