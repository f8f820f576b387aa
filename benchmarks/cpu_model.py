"""Times whole models on the CPU beside llama.cpp's Q4_0 and transformers with bitsandbytes.

    taskset -c 0,1 python benchmarks/cpu_model.py [decode] [prompt] [start] [memory] \\
        [--models 135M 360M 1.7B] [--peers PEERS/bin/python] [--llama-cpp CHECKOUT]

CHECKOUT is llama.cpp's source, with llama-bench and llama-quantize built natively in build/bin.
Its converter runs in the peers' environment, which then needs sentencepiece too.
`taskset` sets the cores for every contender.
Contenders take turns, and each one's best turn counts.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

import jaxint4 as j4
from jaxint4.models.generation import generate_tokens

PEER = Path(__file__).parent / "peers" / "model.py"
COMMAND = (sys.executable, "-m", "jaxint4.cli")
CORES = len(os.sched_getaffinity(0))
DEPTH, NEW_TOKENS, PROMPT = 16, 32, 512
Turn = Callable[[], float]  # runs for a moment, and returns seconds


class Bench:
    """One model in each contender's files, which are made on first use and kept."""

    def __init__(self, size: str, options: argparse.Namespace) -> None:
        self.size, self.options = size, options
        patterns = ["*.json", "model*.safetensors", "merges.txt"]
        self.float = snapshot_download(f"HuggingFaceTB/SmolLM2-{size}", allow_patterns=patterns)
        self._servers: dict[str, subprocess.Popen[str]] = {}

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

    def ours(self, dtype: str, length: int, new: int, *flags: str) -> Turn:
        model = j4.load(self.native(*flags), dtype)
        tokenizer, prompts = j4.Tokenizer(model.files), [range(100, 100 + length)]

        def turn() -> float:
            times = [time.perf_counter()]
            tokens = generate_tokens(model, tokenizer, prompts, new, 0.0, stop_tokens=())
            return seconds(times + [time.perf_counter() for _ in tokens])

        turn()  # compiles
        return turn

    def transformers(self, dtype: str, length: int, new: int) -> Turn:
        if dtype not in self._servers:
            command, pipe = [self.options.peers, PEER, "serve", self.float, dtype], subprocess.PIPE
            self._servers[dtype] = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        server = self._servers[dtype]

        def turn(length: int, new: int) -> float:
            print(json.dumps([length, new]), file=server.stdin, flush=True)
            return seconds(json.loads(server.stdout.readline()))

        turn(8, 2)  # loads, and repacks the weights
        return functools.partial(turn, length, new)

    def llama_cpp(self, head: str, *test: Any) -> Turn:
        command = self.options.llama_cpp / "build/bin/llama-bench", "-m", self.gguf(head)

        def turn() -> float:
            (result,) = json.loads(run(*command, *test, "-t", CORES, "-r", 2, "-o", "json"))
            return min(result["samples_ns"]) * 1e-9 / max(result["n_gen"], 1)

        return turn

    def race(self, title: str, contenders: dict[str, Turn], unit: Callable[[float], str]) -> None:
        laps = [{n: turn() for n, turn in contenders.items()} for _ in range(self.options.turns)]
        print(f"SmolLM2-{self.size}, {title}, on {CORES} core(s)")
        for name in contenders:
            print(f"  {name:48}{unit(min(lap[name] for lap in laps))}", flush=True)

    def close(self) -> None:
        for server in self._servers.values():
            server.communicate()


def run(*command: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def seconds(times: list[float]) -> float:
    """From the start and each token's arrival: the time of a lone token, or of each later one."""
    return times[1] - times[0] if len(times) == 2 else (times[-1] - times[1]) / (len(times) - 2)


def decode(bench: Bench) -> None:
    options, contenders = bench.options, {}
    for head, flags, theirs in (("16-bit", (), "bf16"), ("8-bit", ("--int8-head",), "q8_0")):
        contenders[f"jaxint4, {head} head"] = bench.ours("float32", DEPTH, NEW_TOKENS + 1, *flags)
        if options.llama_cpp:
            test = "-p", 0, "-n", NEW_TOKENS, "-d", DEPTH
            contenders[f"llama.cpp Q4_0, {head} head"] = bench.llama_cpp(theirs, *test)
    if options.peers:
        contenders["transformers, bitsandbytes"] = bench.transformers("bfloat16", DEPTH, 9)
    bench.race("decoding", contenders, lambda each: f"{1 / each:7.1f} tokens/s")


def prompt(bench: Bench) -> None:
    options, contenders = bench.options, {}
    for dtype in options.types:
        contenders[f"jaxint4, {dtype}"] = bench.ours(dtype, PROMPT, 1)
        if options.peers:
            contenders[f"transformers, bitsandbytes, {dtype}"] = bench.transformers(
                dtype, PROMPT, 1
            )
    bench.race(f"a {PROMPT}-token prompt", contenders, lambda total: f"{total * 1e3:7.0f} ms")


def start(bench: Bench) -> None:
    # Every contender keeps its bytecode, as on a user's second run, however it was installed.
    cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bench.options.work / "pyc")}

    def until_output(*command: Any) -> float:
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
        return waited

    text, python = "The capital of France is", bench.options.peers
    commands = {}
    for name, folder in {"4-bit": bench.native(), "float": bench.float}.items():
        commands[f"jaxint4, {name}"] = *COMMAND, "generate", folder, text, "--max-new-tokens=2"
    if python:
        packed = bench.made("bitsandbytes", python, PEER, "quantize", bench.float)
        for name, folder in {"4-bit": packed, "float": bench.float}.items():
            commands[f"transformers, {name}"] = python, PEER, "answer", folder, text
    contenders = {name: functools.partial(until_output, *line) for name, line in commands.items()}
    bench.race("process start to first token", contenders, lambda total: f"{total:7.2f} s")


def memory(bench: Bench) -> None:
    script = (
        "import pathlib, re, sys, time, jaxint4 as j4; start = time.perf_counter(); "
        "model = j4.load(sys.argv[1], format=j4.INT4); status = pathlib.Path('/proc/self/status'); "
        r"peak = re.search(r'VmHWM:\s*(\d+)', status.read_text())[1]; "
        "print(time.perf_counter() - start, j4.summary(model).nbytes, int(peak) * 1024)"
    )
    took, held, peak = map(float, run(sys.executable, "-c", script, bench.float).split())
    print(
        f"SmolLM2-{bench.size}, quantizing while loading: {took:.1f} s, "
        f"{held / 1e9:.2f} GB of weights, {peak / 1e9:.2f} GB at the peak"
    )


def main() -> None:
    parts = {part.__name__: part for part in (decode, prompt, start, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--models", nargs="+", default=["135M", "360M", "1.7B"])
    parser.add_argument("--types", nargs="+", default=["bfloat16", "float32"], help="for prompt")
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
