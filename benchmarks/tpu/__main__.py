"""Runs the TPU tests and the benchmark on one chip, with no network, writing results as they come.

python -m benchmarks.tpu results
"""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.accelerator import cases, model, products, report, runs, training
from jaxint4.ops.matmul.tpu import local_tpu


def main() -> None:
    args = runs.parser(__doc__, ["tests", "products", "model", "train"]).parse_args()
    # A TPU serves one process at a time, so the tests come before this one opens it.
    tested = runs.run_tests("tpu", "-n", "0") if "tests" in args.stages else ""
    if (device := local_tpu()) is None:
        sys.exit("This needs a TPU, and JAX finds none.")
    title = f"# {device.device_kind}, jax {jax.__version__}\n{tested}"
    runs.publish(lines(title, args), args.folder)


def lines(title: str, args: argparse.Namespace) -> Iterator[str]:
    yield title
    if "products" in args.stages:
        log = args.folder / "products.jsonl"
        yield from report.tables(runs.record(time_products(args.shapes), log))
    if "model" in args.stages:
        yield from (f"- {name}: {model.prepare(name)()}" for name in cases.FORMATS)
    if "train" in args.stages:
        yield f"- training on 2048 tokens: {training.prepare((2048, True))()}"


def time_products(shapes: list[str]) -> Iterator[dict[str, Any]]:
    for shape in shapes:
        for case, how in products.jobs(cases.all_cases(list(cases.FORMATS), [shape])):
            yield {**case._asdict(), "by": how, **products.prepare((case, how))()}
        cases.cold_weights.cache_clear()  # every shape's copies would not fit together


if __name__ == "__main__":
    main()
