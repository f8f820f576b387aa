"""Runs the TPU tests and the benchmark on one chip, with no network, writing results as they come.

python -m benchmarks.tpu results
"""

import argparse
import pathlib
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.gpu import cases, model, products, report
from benchmarks.gpu.__main__ import record
from jaxint4.ops.tpu import local_tpu

STAGES = ["tests", "products", "model"]
TESTS = pathlib.Path(__file__).parents[2] / "tests/tpu/test_on_device.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="where results go")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--shapes", nargs="+", choices=cases.SHAPES, default=list(cases.SHAPES))
    args = parser.parse_args()
    # A TPU serves one process at a time, so the tests come before this one opens it.
    tested = run_tests() if "tests" in args.stages else ""
    if (device := local_tpu()) is None:
        sys.exit("This needs a TPU, and JAX finds none.")
    args.folder.mkdir(parents=True, exist_ok=True)

    with open(args.folder / "report.md", "a", buffering=1) as summary:
        for line in lines(f"# {device.device_kind}, jax {jax.__version__}\n{tested}", args):
            for stream in (summary, sys.stdout):
                print(line, file=stream, flush=True)


def lines(title: str, args: argparse.Namespace) -> Iterator[str]:
    yield title
    if "products" in args.stages:
        yield from report.tables(record(time_products(args.shapes), args.folder / "products.jsonl"))
    if "model" in args.stages:
        yield from (f"- {name}: {model.prepare(name)()}" for name in cases.FORMATS)


def run_tests() -> str:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(TESTS)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}\nThe tests failed, so nothing was timed.")
    return done.stdout.splitlines()[-1]


def time_products(shapes: list[str]) -> Iterator[dict[str, Any]]:
    formats = list(cases.FORMATS)
    for shape in shapes:
        for case in cases.all_cases(formats, [shape]):
            for how in ["jaxint4", "xla bfloat16"][: 2 if case.format == formats[0] else 1]:
                yield {**case._asdict(), "by": how, **products._prepare((case, how))()}
        cases._cold_weights.cache_clear()  # every shape's copies would not fit together


if __name__ == "__main__":
    main()
