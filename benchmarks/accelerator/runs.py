"""The parts of a run that do not depend on the device."""

import argparse
import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

from benchmarks.accelerator.cases import SHAPES


def parser(description: str | None, stages: list[str]) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("folder", type=pathlib.Path, help="where results go")
    options.add_argument("--stages", nargs="+", choices=stages, default=stages)
    options.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    return options


def run_tests(kind: str, *options: str) -> str:
    tests = pathlib.Path(__file__).parents[2] / "tests" / kind / "test_on_device.py"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *options, str(tests)]
    any_device = os.environ | {"JAX_PLATFORMS": ""}
    done = subprocess.run(command, env=any_device, stdout=subprocess.PIPE, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{done.stdout}\nThe tests failed, so nothing was timed.")
    return done.stdout.splitlines()[-1]


def publish(lines: Iterable[str], folder: pathlib.Path) -> None:
    """Prints each line as it comes, and adds it to the report."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "report.md", "a") as report:
        for line in lines:
            for stream in (report, sys.stdout):
                print(line, file=stream, flush=True)


def record(rows: Iterable[dict[str, Any]], path: pathlib.Path) -> list[dict[str, Any]]:
    kept = []
    with open(path, "a", buffering=1) as log:
        for row in rows:
            print(json.dumps(row), file=log)
            kept.append(row)
    return kept
