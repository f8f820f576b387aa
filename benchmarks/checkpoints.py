"""Times loading, converting and decoding other tools' layouts, beside reading the files.

    python benchmarks/checkpoints.py [load] [convert] [decode] [growth] [--model 1.7B]
                                     [--keep FOLDER]

Files are in the page cache. Contenders take turns, and each one's best turn counts.
"""

import argparse
import dataclasses
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxint4 as j4
from jaxint4.checkpoints.files import shards
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.trees.leaves import map_weights
from jaxint4.generation.generate import generate_tokens
from jaxint4.models.families import parse_config

SYMMETRIC = j4.Format(symmetric=True)
# Each name's layout, and the format of ours that it is timed beside.
CASES = {
    "native": ("native", j4.INT4),
    "gptq": ("gptq", SYMMETRIC),
    "gptq act-order": ("gptq", SYMMETRIC),
    "awq": ("awq", j4.INT4),
    "compressed-tensors": ("compressed-tensors", j4.INT4),
    "bitsandbytes": ("bitsandbytes", j4.NF4),
}
TARGETS = dict.fromkeys(("native", "gptq", "awq"), "compressed-tensors") | {
    "compressed-tensors": "awq"
}
SCRIPTS = {
    "read": "kept = [path.read_bytes() for path in files]",
    "load": "jax.block_until_ready(jaxint4.load(sys.argv[1]))",
    "copy": """
with open(sys.argv[2], "wb") as out:
    for path in files:
        out.write(path.read_bytes())
    out.flush(), os.fsync(out.fileno())""",
    "convert": "jaxint4.cli.app(['convert', *sys.argv[1:]], standalone_mode=False)",
}
# Start-up is left out, and nothing is compiled beforehand.
TIMED = """
import jax, jaxint4.cli, os, pathlib, sys, time
files = [path for path in pathlib.Path(sys.argv[1]).rglob("*") if path.is_file()]
for path in files:
    with open(path, "rb", buffering=0) as file:
        while file.read(1 << 16): pass
jax.devices()
start = time.perf_counter()
{}
print(time.perf_counter() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def shuffled(model: j4.Model) -> j4.Model:
    """As with act-order, layers that read the same input have the same order."""

    def reorder(path: str, weight: Any) -> Any:
        if not is_quantized(weight):
            return weight
        _, index, name, _ = path.split("/")
        site = {"q": 0, "k": 0, "v": 0, "o": 1, "gate": 2, "up": 2, "down": 3}[name[:-5]]
        order = np.random.default_rng([int(index), site]).permutation(weight.inputs)
        return dataclasses.replace(weight, order=jax.device_put(order.astype(np.int32)))

    return map_weights(reorder, model)


def folder_for(name: str, options: argparse.Namespace) -> Path:
    folder, (layout, fmt) = options.keep / f"{options.model} {name}", CASES[name]
    if not folder.exists():
        model = j4.load(f"HuggingFaceTB/SmolLM2-{options.model}", format=fmt)
        j4.save(shuffled(model) if "order" in name else model, folder, layout)
    return folder


def run(script: str, *arguments: object) -> tuple[float, float]:
    """Returns the seconds that a new process takes beyond start-up, and its peak memory in GB."""
    command = [sys.executable, "-c", TIMED.format(SCRIPTS[script]), *map(str, arguments)]
    seconds, peak = subprocess.run(command, capture_output=True, check=True).stdout.split()[-2:]
    return float(seconds), int(peak) * 1024 / 1e9


def time_files(folder: Path, target: str, options: argparse.Namespace) -> dict[str, Any]:
    jobs: dict[str, tuple[object, ...]] = {"read": (), "load": ()}
    with tempfile.TemporaryDirectory(dir=options.keep) as out:
        if "convert" in options.parts:
            jobs |= {
                "copy": (f"{out}/copy",),
                "convert": (f"{out}/new", "--force", "--layout", target),
            }
        turns = [{x: run(x, folder, *jobs[x]) for x in jobs} for _ in range(options.turns)]
    size = sum(path.stat().st_size for path in folder.rglob("*")) / 1e9
    best = {job: min(turn[job] for turn in turns) for job in jobs}
    return {"GB": round(size, 2)} | {x: "{:.2f} s, {:.2f} GB".format(*best[x]) for x in jobs}


def time_growth(options: argparse.Namespace) -> None:
    """SmolLM2-135M's first block, 100 and 1,000 times over, with a shard for each."""
    model = j4.load("HuggingFaceTB/SmolLM2-135M", format=SYMMETRIC)
    block = model.layers[0]
    shards.SHARD_BYTES = sum(leaf.nbytes for leaf in jax.tree.leaves(block))
    for layout, count in itertools.product(("gptq", "native"), (100, 1000)):
        settings = model.files.json("config.json") | {"num_hidden_layers": count}
        files, config = model.files.with_json("config.json", settings), parse_config(settings)
        deep = dataclasses.replace(model, layers=(block,) * count, files=files, config=config)
        with tempfile.TemporaryDirectory(dir=options.keep) as folder:
            start = time.perf_counter()
            j4.save(deep, folder, layout)
            saving = {"save": f"{time.perf_counter() - start:.2f} s"}
            print(
                layout,
                count,
                "layers",
                saving | time_files(Path(folder), "awq", options),
                flush=True,
            )


def time_decoding(name: str, options: argparse.Namespace) -> dict[str, Any]:
    ours = j4.load(f"HuggingFaceTB/SmolLM2-{options.model}", format=CASES[name][1])
    models = {"ours": ours, "imported": j4.load(folder_for(name, options))}

    # On one core, CPU time is the same figure without other processes in it.
    clock = time.process_time if len(os.sched_getaffinity(0)) == 1 else time.perf_counter
    tokenizer = j4.Tokenizer(ours.files)

    def speed(model: j4.Model) -> float:
        steps = generate_tokens(model, tokenizer, [list(range(100, 116))], 9, 0.0, stop_tokens=())
        times = [clock() for _ in steps]
        return 1 / float(np.median(np.diff(times[1:])))

    turns = np.array([list(map(speed, models.values())) for _ in range(10 * options.turns)])
    speeds = {key: round(float(x), 1) for key, x in zip(models, turns.max(0), strict=True)}
    return speeds | {"median ratio": round(float(np.median(turns[:, 1] / turns[:, 0])), 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["load", "convert", "decode"])
    parser.add_argument("--model", default="1.7B", choices=["135M", "360M", "1.7B"])
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="Where the checkpoints are made, and kept.")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "vLLM")
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        if "growth" in options.parts:
            time_growth(options)
        for name in options.cases:
            if {"load", "convert"} & set(options.parts):
                layout = CASES[name][0]
                target = layout if "order" in name else TARGETS.get(layout, layout)
                print(name, time_files(folder_for(name, options), target, options), flush=True)
            if "decode" in options.parts:
                print(name, "tokens/s", json.dumps(time_decoding(name, options)), flush=True)


if __name__ == "__main__":
    main()
