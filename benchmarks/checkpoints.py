"""Times loading, converting and decoding other tools' layouts, beside reading the files.

    python benchmarks/checkpoints.py [load] [convert] [decode] [--model 1.7B] [--keep FOLDER]

Files are in the page cache. Contenders take turns, and each one's best turn counts.
"""

import argparse
import dataclasses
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
from jaxint4.core.array import is_quantized
from jaxint4.core.trees import map_weights
from jaxint4.models.generation import generate_tokens

SYMMETRIC = j4.Format(symmetric=True)
# Each name's layout, and the format of ours that it is timed beside.
CASES = {
    "gptq": ("gptq", SYMMETRIC),
    "gptq act-order": ("gptq", SYMMETRIC),
    "awq": ("awq", j4.INT4),
    "compressed-tensors": ("compressed-tensors", j4.INT4),
    "bitsandbytes": ("bitsandbytes", j4.NF4),
}
TARGETS = {"gptq": "compressed-tensors", "awq": "compressed-tensors", "compressed-tensors": "awq"}
START = "import jax, jaxint4.cli, sys, pathlib; jax.devices()"
SCRIPTS = {
    "start-up": START,
    "read": f"{START}; kept = [p.read_bytes() for p in pathlib.Path(sys.argv[1]).iterdir()]",
    "load": f"{START}; jax.block_until_ready(jaxint4.load(sys.argv[1]))",
    "copy": f"""{START}; import os
for path in pathlib.Path(sys.argv[1]).iterdir():
    with open(sys.argv[2], "wb") as file:
        file.write(path.read_bytes()), file.flush(), os.fsync(file.fileno())""",
    "convert": f"{START}; sys.argv[1:1] = ['convert']; jaxint4.cli.main()",
}
PEAK = """import atexit
atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"""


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


def run(script: str, *arguments: object) -> tuple[float, float, float]:
    """Returns a new process's CPU seconds, its seconds, and its peak memory in GB."""
    command = [sys.executable, "-c", f"{PEAK}\n{SCRIPTS[script]}", *map(str, arguments)]
    start, used = time.perf_counter(), sum(os.times()[2:4])
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds, used = time.perf_counter() - start, sum(os.times()[2:4]) - used
    return used, seconds, int(output.split()[-1]) * 1024 / 1e9


def time_files(name: str, options: argparse.Namespace) -> dict[str, Any]:
    folder, layout = folder_for(name, options), CASES[name][0]
    with tempfile.TemporaryDirectory(dir=options.keep) as out:
        jobs: dict[str, tuple[object, ...]] = {"start-up": (), "read": (folder,)}
        if "load" in options.parts:
            jobs["load"] = (folder,)
        if "convert" in options.parts:
            target = layout if "order" in name else TARGETS.get(layout, layout)
            jobs["copy"] = folder, f"{out}/copy"
            jobs["convert"] = folder, f"{out}/model", "--force", "--layout", target
        turns = [{job: run(job, *jobs[job]) for job in jobs} for _ in range(options.turns)]
    best = {job: min(turn[job] for turn in turns) for job in jobs}
    size = sum(path.stat().st_size for path in folder.iterdir()) / 1e9
    return {"GB": round(size, 2)} | {
        job: "{:.2f} CPU s, {:.2f} s, {:.2f} GB".format(*best[job]) for job in jobs
    }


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
        for name in options.cases:
            if {"load", "convert"} & set(options.parts):
                print(name, json.dumps(time_files(name, options)), flush=True)
            if "decode" in options.parts:
                print(name, "tokens/s", json.dumps(time_decoding(name, options)), flush=True)


if __name__ == "__main__":
    main()
