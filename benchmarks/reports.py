"""Times `evaluate`, `summary` and the report, and draws the README's plot.

    taskset -c 0 python benchmarks/reports.py evaluate FILE [--kilobytes 16 160] \\
        [--dtype float32] [--peers PEERS/bin/python]
    taskset -c 0 python benchmarks/reports.py summary
    taskset -c 0 python benchmarks/reports.py report
    python benchmarks/reports.py figure docs/damage.png

Each timing is of a new process. The model is rounded to nearest as it is loaded.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PEER = Path(__file__).parent / "peers" / "scoring.py"
COMMAND = (sys.executable, "-m", "jaxint4.cli")
LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
SCORE = """
import json, pathlib, sys, time, jaxint4 as j4
name, path, dtype = sys.argv[1:]
model, reference = j4.load(name, dtype, j4.INT4), j4.load(name, dtype)
start = time.perf_counter()
found = j4.evaluate(model, pathlib.Path(path), reference)
figures = {"tokens": found.tokens, "reference_perplexity": found.reference_perplexity}
print(json.dumps(figures | {"seconds": time.perf_counter() - start}))
"""


def timed(*command: Any) -> tuple[str, str]:
    """Returns a process's output, and its time and peak memory in words."""
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed.")
    return (
        output,
        f"{time.perf_counter() - start:.2f} s in all, {usage.ru_maxrss / 1e6 * 1.024:.2f} GB",
    )


def evaluate(options: argparse.Namespace, scratch: Path) -> None:
    contenders = {"jaxint4": (sys.executable, "-c", SCORE)}
    contenders |= {"transformers": (options.peers, PEER)} if options.peers else {}
    for kilobytes in options.kilobytes:
        text = options.file.read_text(encoding="utf-8")[: 1000 * kilobytes]
        (path := scratch / "text.txt").write_text(text, encoding="utf-8")
        for name, command in contenders.items():
            output, cost = timed(*command, options.model, path, options.dtype)
            found = json.loads(output.splitlines()[-1])
            print(
                f"{name}, {kilobytes} kB, {options.dtype}: {found['tokens']:,} tokens in "
                f"{found['seconds']:.1f} s; {cost}; "
                f"float perplexity {found['reference_perplexity']:.4f}",
                flush=True,
            )


def summary(_: argparse.Namespace, scratch: Path) -> None:
    (scratch / "config.json").write_text(json.dumps(LLAMA_70B))
    for platform in ("cpu", "gpu", "tpu") * 2:
        flags = "--grid=int4", "--context=8192", "--rank=16", f"--platform={platform}"
        print(f"70B on a {platform}:", timed(*COMMAND, "summary", scratch, *flags)[1], flush=True)


def report(options: argparse.Namespace, scratch: Path) -> None:
    path = options.file or scratch / "report.html"
    cost = timed(*COMMAND, "summary", options.model, "--report", path, "--force")[1]
    print(f"{cost}; the page has {path.stat().st_size / 1e6:.2f} MB")


def figure(options: argparse.Namespace, _: Path) -> None:
    import jaxint4 as j4

    plot = j4.plots.damage_map(j4.diagnose(j4.load(options.model)))
    plot.set_size_inches(7.5, 3.4)
    plot.suptitle(f"{Path(options.model).name}, rounded to nearest in INT4", fontweight="bold")
    plot.savefig(options.file, dpi=170, metadata={"Software": None})


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (evaluate, summary, report, figure)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--kilobytes", type=int, nargs="+", default=[16, 160])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--peers", help="A Python that has benchmarks/peers/requirements.txt.")
    options = parser.parse_args()
    if options.task in ("evaluate", "figure") and not options.file:
        parser.error(f"{options.task} needs a file")
    with tempfile.TemporaryDirectory() as scratch:
        tasks[options.task](options, Path(scratch))
