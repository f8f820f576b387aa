"""Runs the GPU tests, the tuning and the benchmark, with no network, writing results as they come.

python -m benchmarks.gpu results --peers-python /path/to/a/python/with/torch
"""

import argparse
import json
import os
import pathlib
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from benchmarks.gpu import model, products, report, workers
from benchmarks.gpu.cases import FORMATS, SHAPES, Case, all_cases
from jaxint4.ops.gpu.device import local_gpu
from pallas_kernels.gpu.tiling import TABLE

STAGES = ["tests", "tune", "products", "model"]
HERE = pathlib.Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="where results go")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tries", type=int, default=5, help="tilings to time for each product")
    parser.add_argument("--peers-python", help="an interpreter with PyTorch and the peers")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # many processes share the card
    if (device := local_gpu()) is None:
        sys.exit("This needs an NVIDIA GPU, and JAX finds none.")
    args.folder.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()

    with open(args.folder / "report.md", "a", buffering=1) as summary:

        def say(line: str) -> None:
            for stream in (summary, sys.stdout):
                print(line, file=stream, flush=True)

        def begin(stage: str) -> bool:
            if stage in args.stages:
                say(f"\n## {stage}, from {time.monotonic() - start:.0f} s")
            return stage in args.stages

        say(f"# {device.device_kind}, jax {jax.__version__}")
        if begin("tests"):
            say(run_tests())
        if begin("tune"):
            cases = all_cases(["default", "nf4"], args.shapes)
            tried = record(products.tune(cases, args.tries), args.folder / "tuning.jsonl")
            say(f"{len(tried)} tilings, {sum('failed' in row for row in tried)} failed")
            shutil.copy(TABLE, args.folder)
        if begin("products"):
            cases, log = all_cases(list(FORMATS), args.shapes), args.folder / "products.jsonl"
            results = record(products.benchmark(cases), log)
            results += (
                record(time_peers(cases, args.peers_python), log) if args.peers_python else []
            )
            say("\n".join(report.tables(results)))
        if begin("model"):
            for name, result in workers.measure_all(model.prepare, [*FORMATS, "bfloat16"]):
                say(f"- {name}: {result}")
        say(f"\nDone in {time.monotonic() - start:.0f} s.")


def run_tests() -> str:
    tests = HERE.parents[1] / "tests/gpu/test_on_device.py"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", "logical", str(tests)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=240)
    if done.returncode:
        sys.exit(f"{done.stdout}\nThe tests failed, so nothing was tuned or timed.")
    return done.stdout.splitlines()[-1]


def time_peers(cases: list[Case], python: str) -> Iterator[dict[str, Any]]:
    command = [python, str(HERE / "peers.py"), json.dumps([case.for_peers() for case in cases])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        yield from (json.loads(line) for line in process.stdout if line.startswith("{"))


def record(rows: Iterable[dict[str, Any]], path: pathlib.Path) -> list[dict[str, Any]]:
    kept = []
    with open(path, "a", buffering=1) as log:
        for row in rows:
            print(json.dumps(row), file=log)
            kept.append(row)
    return kept


if __name__ == "__main__":
    main()
