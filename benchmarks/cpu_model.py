"""Times whole models on the CPU beside llama.cpp's Q4_0 and transformers with bitsandbytes.

    taskset -c 0,1 python benchmarks/cpu_model.py [decode] [prompt] [context] [batch] [start] \\
        [memory] [--models 135M 360M 1.7B] [--peers PEERS/bin/python] [--llama-cpp CHECKOUT]

A model is a size of SmolLM2, or a hub id.
CHECKOUT is llama.cpp's source, with llama-batched-bench and llama-quantize in build/bin, built
natively as Release. Its converter runs in the peers' environment, which then needs sentencepiece.
`taskset` sets the cores for every contender. They take turns, and each one's best turn counts.
"""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download

import jaxint4 as j4
from jaxint4.generation.decoding import decode as decode_tokens
from jaxint4.generation.sampling import Sampler
from jaxint4.ops.attention.cache import slots_for

PEER = Path(__file__).parent / "peers" / "model.py"
COMMAND = (sys.executable, "-m", "jaxint4.cli")
CORES = len(os.sched_getaffinity(0))
Turn = Callable[[], tuple[float, ...]]  # runs for a moment, and returns seconds


class Job(NamedTuple):
    """A turn at it returns the seconds to the first tokens, and those of each later step."""

    batch: int
    length: int
    new: int


class Bench:
    """One model in each contender's files, which are made on first use and kept."""

    def __init__(self, size: str, options: argparse.Namespace) -> None:
        name = size if "/" in size else f"HuggingFaceTB/SmolLM2-{size}"
        self.size, self.options = name.rpartition("/")[2], options
        patterns = ["*.json", "model*.safetensors", "merges.txt"]
        self.float = snapshot_download(name, allow_patterns=patterns)
        self._servers: dict[str, subprocess.Popen[str]] = {}
        self._load = functools.cache(j4.load)

    def made(self, name: str, *command: Any, after: tuple[str, ...] = ()) -> Path:
        path = self.options.work / f"{self.size}-{name}"
        if not path.exists():
            run(*command, path.with_name(f"new-{path.name}"), *after)
            path.with_name(f"new-{path.name}").rename(path)
        return path

    def native(self, *flags: str) -> Path:
        command = *COMMAND, "quantize", "--method=nearest", *flags, self.float
        return self.made("native" + "".join(flags), *command)

    def gguf(self, head: str) -> Path:
        source, python = self.options.llama_cpp, self.options.peers
        convert = python, source / "convert_hf_to_gguf.py", self.float, "--outtype", "bf16"
        wide = self.made("bf16.gguf", *convert, "--outfile")
        quantize = source / "build/bin/llama-quantize", "--pure", "--token-embedding-type", head
        return self.made(f"q4_0-{head}.gguf", *quantize, wide, after=("Q4_0",))

    def ours(
        self,
        job: Job,
        dtype: str = "float32",
        *flags: str,
        cache: str | None = None,
        activations: str | None = None,
    ) -> Turn:
        model = self._load(self.native(*flags), dtype)
        model = j4.with_activations(model, activations) if activations else model
        options = {"slots": slots_for(job.length + job.new, job.batch), "cache": cache}

        def turn(length: int, new: int) -> tuple[float, ...]:
            prompts = [range(100 + row, 100 + row + length) for row in range(job.batch)]
            times = [time.perf_counter()]
            steps = decode_tokens(model, prompts, new + 1, Sampler(), **options)
            return seconds(times + [time.perf_counter() for _ in steps])

        turn(min(job.length, 256 + 64 + 16), min(job.new, 2))  # compiles each size of chunk
        return functools.partial(turn, job.length, job.new)

    def transformers(self, job: Job, dtype: str = "bfloat16") -> Turn:
        if dtype not in self._servers:
            command, pipe = [self.options.peers, PEER, "serve", self.float, dtype], subprocess.PIPE
            self._servers[dtype] = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        server = self._servers[dtype]

        def turn(length: int, new: int) -> tuple[float, ...]:
            print(json.dumps([job.batch, length, new + 1]), file=server.stdin, flush=True)
            return seconds(json.loads(server.stdout.readline()))

        turn(8, 1)  # loads, and repacks the weights
        return functools.partial(turn, job.length, min(job.new, 8))

    def llama_cpp(
        self, job: Job, head: str = "bf16", cache: str = "f16", flash: str = "on"
    ) -> Turn:
        batches = ",".join(
            [str(job.batch)] * (2 if job.batch * job.length <= 512 else 1)
        )  # to warm up
        command = (
            *(self.options.llama_cpp / "build/bin/llama-batched-bench", "-m", self.gguf(head)),
            *("-npl", batches, "-npp", job.length, "-ntg", max(job.new, 1), "-t", CORES),
            *("-c", job.batch * slots_for(job.length + job.new + 1, job.batch), "-fa", flash),
            *("-ctk", cache, "-ctv", cache, "--output-format", "jsonl"),
        )

        def turn() -> tuple[float, ...]:
            laps = [json.loads(line) for line in run(*command).splitlines() if line.startswith("{")]
            return min(lap["t_pp"] for lap in laps), min(lap["t_tg"] / lap["tg"] for lap in laps)

        return turn

    def race(
        self, title: str, entries: dict[str, Callable[[], Turn]], unit: Callable[..., str]
    ) -> None:
        """Runs those that `--only` names and that are installed."""
        options = self.options
        missing = ("llama",) * (not options.llama_cpp) + ("transformers",) * (not options.peers)
        turns = {
            name: enter()
            for name, enter in entries.items()
            if re.search(options.only, name) and not name.startswith(missing)
        }
        laps = [{name: turn() for name, turn in turns.items()} for _ in range(options.turns)]
        print(f"{self.size}, {title}, on {CORES} core(s)")
        for name in turns:
            best = map(min, zip(*(lap[name] for lap in laps), strict=True))
            print(f"  {name:48}{unit(*best)}", flush=True)

    def race_at(self, job: Job, entries: dict[str, Callable[[], Turn]]) -> None:
        def unit(first: float, step: float) -> str:
            rate = f", then {job.batch / step:6.1f} tokens/s" if job.new else ""
            return f"{first * 1e3:7.0f} ms{rate}"

        self.race(f"{job.batch} x {job.length} tokens of prompt", entries, unit)

    def close(self) -> None:
        for server in self._servers.values():
            server.communicate()


def run(*command: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def seconds(times: list[float]) -> tuple[float, float]:
    """From the start and each token's arrival: the time of the first, and of each later one."""
    return times[1] - times[0], (times[-1] - times[1]) / max(len(times) - 2, 1)


def decode(bench: Bench) -> None:
    job = Job(1, 16, 32)
    entries = {
        "jaxint4, 16-bit head": lambda: bench.ours(job),
        "llama.cpp, 16-bit head": lambda: bench.llama_cpp(job),
        "jaxint4, 8-bit head": lambda: bench.ours(job, "float32", "--int8-head"),
        "llama.cpp, 8-bit head": lambda: bench.llama_cpp(job, "q8_0"),
        "transformers": lambda: bench.transformers(job),
    }
    bench.race_at(job, entries)


def at_each_precision(bench: Bench, job: Job) -> None:
    entries = {
        "jaxint4, float32": lambda: bench.ours(job),
        "jaxint4, bfloat16": lambda: bench.ours(job, "bfloat16"),
        "jaxint4, int8 activations": lambda: bench.ours(job, "bfloat16", activations="int8"),
        "llama.cpp": lambda: bench.llama_cpp(job),
        "transformers": lambda: bench.transformers(job),
    }
    bench.race_at(job, entries)


def prompt(bench: Bench) -> None:
    at_each_precision(bench, Job(1, 512, 0))


def batch(bench: Bench) -> None:
    for size in bench.options.batches:
        at_each_precision(bench, Job(size, 32, 16))


def context(bench: Bench) -> None:
    job, rounded = Job(1, bench.options.context - 32, 32), {"activations": "int8", "cache": "int8"}
    entries = {
        "jaxint4, float32": lambda: bench.ours(job),
        "jaxint4, bfloat16": lambda: bench.ours(job, "bfloat16"),
        "jaxint4, int8 activations and cache": lambda: bench.ours(job, "bfloat16", **rounded),
        "llama.cpp, f16 cache": lambda: bench.llama_cpp(job),
        "llama.cpp, f16 cache, no flash attention": lambda: bench.llama_cpp(job, flash="off"),
        "llama.cpp, q8_0 cache": lambda: bench.llama_cpp(job, cache="q8_0"),
    }
    bench.race_at(job, entries)


def start(bench: Bench) -> None:
    # Every contender keeps its bytecode, as on a user's second run, however it was installed.
    cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bench.options.work / "pyc")}

    def until_output(*command: Any) -> tuple[float]:
        began, streams = (
            time.perf_counter(),
            {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL},
        )
        with subprocess.Popen(command, env=os.environ | cached, **streams) as process:
            process.stdout.read(1)
            waited = time.perf_counter() - began
            process.communicate()
        if process.returncode:
            sys.exit(f"{command} failed.")
        return (waited,)

    text, python = "The capital of France is", bench.options.peers
    commands = {}
    for name, folder in {"4-bit": bench.native(), "float": bench.float}.items():
        commands[f"jaxint4, {name}"] = *COMMAND, "generate", folder, text, "--max-new-tokens=2"
    if python:
        packed = bench.made("bitsandbytes", python, PEER, "quantize", bench.float)
        for name, folder in {"4-bit": packed, "float": bench.float}.items():
            commands[f"transformers, {name}"] = python, PEER, "answer", folder, text
    entries = {
        name: lambda line=line: functools.partial(until_output, *line)
        for name, line in commands.items()
    }
    bench.race("process start to first token", entries, lambda total: f"{total:7.2f} s")


def memory(bench: Bench) -> None:
    script = (
        "import pathlib, re, sys, time, jaxint4 as j4; start = time.perf_counter(); "
        "model = j4.load(sys.argv[1], format=j4.INT4); status = pathlib.Path('/proc/self/status'); "
        r"peak = re.search(r'VmHWM:\s*(\d+)', status.read_text())[1]; "
        "print(time.perf_counter() - start, j4.summary(model).nbytes, int(peak) * 1024)"
    )
    took, held, peak = map(float, run(sys.executable, "-c", script, bench.float).split())
    print(
        f"{bench.size}, quantizing while loading: {took:.1f} s, "
        f"{held / 1e9:.2f} GB of weights, {peak / 1e9:.2f} GB at the peak"
    )


def main() -> None:
    parts = {part.__name__: part for part in (decode, prompt, context, batch, start, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--models", nargs="+", default=["135M", "360M", "1.7B"])
    parser.add_argument("--batches", nargs="+", type=int, default=[2, 8, 32])
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--only", default="", help="a pattern that contenders' names must hold")
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--work", type=Path, help="keeps the converted models for the next run")
    options = parser.parse_args()
    if options.llama_cpp and not options.peers:
        parser.error("--llama-cpp needs --peers, whose environment runs its converter")
    with tempfile.TemporaryDirectory() as scratch:
        options.work = options.work or Path(scratch)
        options.work.mkdir(exist_ok=True)
        for size in options.models:
            bench = Bench(size, options)
            for name in options.parts or parts:
                parts[name](bench)
            bench.close()


if __name__ == "__main__":
    main()
