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
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.accelerator import model, products, report, runs, training
from benchmarks.accelerator.cases import FORMATS, Case, all_cases
from benchmarks.gpu import tuning, workers
from jaxint4.ops.gpu_device import local_gpu
from pallas_kernels.gpu.tiling import TABLE


def run_tests(_: argparse.Namespace) -> Iterator[str]:
    yield runs.run_tests("gpu", "-n", "logical", "--maxprocesses", "16", "--dist", "load")


def tune(args: argparse.Namespace) -> Iterator[str]:
    rows = tuning.tune(all_cases(["default", "nf4"], args.shapes), args.tries)
    tried = runs.record(rows, args.folder / "tuning.jsonl")
    shutil.copy(TABLE, args.folder)
    yield f"{len(tried)} tilings, {sum('failed' in row for row in tried)} failed"


def time_products(args: argparse.Namespace) -> Iterator[str]:
    cases, log = all_cases(list(FORMATS), args.shapes), args.folder / "products.jsonl"
    ours = workers.measure_all(products.prepare, products.jobs(cases))
    results = runs.record(({**case._asdict(), "by": by, **us} for (case, by), us in ours), log)
    if args.peers_python:
        results += runs.record(time_peers(cases, args.peers_python), log)
    yield from report.tables(results)


def time_peers(cases: list[Case], python: str) -> Iterator[dict[str, Any]]:
    script = pathlib.Path(__file__).with_name("peers.py")
    command = [python, str(script), json.dumps([case.for_peers() for case in cases])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield from (json.loads(line) for line in process.stdout or () if line.startswith("{"))


def time_model(_: argparse.Namespace) -> Iterator[str]:
    for name, result in workers.measure_all(model.prepare, [*FORMATS, "bfloat16", "experts"]):
        yield f"- {name}: {result}"


def time_training(args: argparse.Namespace) -> Iterator[str]:
    for remat in (True, False):
        for _, result in workers.measure_all(training.prepare, [(2048, remat)]):
            yield f"- jaxint4, remat={remat}: {result}"
    if args.peers_python:
        script = pathlib.Path(__file__).with_name("peer_training.py")
        found = subprocess.check_output([args.peers_python, str(script), "2048"], text=True)
        yield from (f"- PEFT: {line}" for line in found.splitlines())


STAGES = {
    "tests": run_tests,
    "tune": tune,
    "products": time_products,
    "model": time_model,
    "train": time_training,
}


def lines(device: Any, args: argparse.Namespace) -> Iterator[str]:
    start = time.monotonic()
    yield f"# {device.device_kind}, jax {jax.__version__}"
    for stage in args.stages:
        yield f"\n## {stage}, from {time.monotonic() - start:.0f} s"
        yield from STAGES[stage](args)
    yield f"\nDone in {time.monotonic() - start:.0f} s."


def main() -> None:
    parser = runs.parser(__doc__, list(STAGES))
    parser.add_argument("--tries", type=int, default=5, help="tilings to time for each product")
    parser.add_argument("--peers-python", help="an interpreter with PyTorch and the peers")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # many processes share the card
    if (device := local_gpu()) is None:
        sys.exit("This needs an NVIDIA GPU, and JAX finds none.")
    runs.publish(lines(device, args), args.folder)


if __name__ == "__main__":
    main()
