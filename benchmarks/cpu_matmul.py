"""Times the CPU kernel beside the memory's speed, XLA's dense product and the 4-bit peers.

    taskset -c 0 python -m benchmarks.cpu_matmul [one-row] [head] [rows] [w4a8] [gradient] \\
        [--shape INPUTS OUTPUTS] [--peers PEERS/bin/python] [--ggml LLAMA_CPP/build/bin]

`taskset` sets the cores for every contender. Each product reads the next of enough copies of its
weight to overflow the cache. Contenders take turns, and each one's best turn counts.
"""

import argparse
import concurrent.futures
import ctypes
import functools
import itertools
import json
import os
import pathlib
import subprocess
import time
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxint4 as j4
from benchmarks.peers.ggml import Q4Weights
from jaxint4.ops.cpu import integers, processor
from jaxint4.ops.cpu.ir import I32, I64, PTR, VOID, Function, Module, Variable, add_up

WORKING_SET = 256 << 20
STINT_SECONDS = 0.05
FORMATS = (
    j4.INT4,
    j4.Format(group_size=32),
    j4.Format(group_size=128, symmetric=True),
    j4.Format(group_size=100, double_quant="fp8"),
    j4.Format(group_size=None),
    j4.NF4,
    j4.Format("fp4"),
    j4.Format("int8", symmetric=True),
)
TYPES = ("float32", "bfloat16")
Turn = Callable[[], float]  # runs for a moment, and returns the seconds per product


def race(contenders: dict[Any, Turn], turns: int) -> dict[Any, float]:
    def best_of(turn: Turn) -> float:
        # The first milliseconds after another contender are slow, whichever one runs.
        times, stop = [turn()], time.perf_counter() + STINT_SECONDS
        while time.perf_counter() < stop:
            times.append(turn())
        return min(times)

    laps = [{name: best_of(turn) for name, turn in contenders.items()} for _ in range(turns)]
    return {name: min(lap[name] for lap in laps) for name in contenders}


def random(shape: tuple[int, int], dtype: str = "float32") -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32), dtype)


class Copies:
    """Hands out the copies of a weight that have gone unread the longest."""

    def __init__(self, weight: Any) -> None:
        self.count, self._size = -(-WORKING_SET // weight.nbytes), weight.size
        self._next = itertools.cycle([jax.tree.map(jnp.copy, weight) for _ in range(self.count)])

    def per_turn(self, rows: int) -> int:
        return max(1, min(self.count, 256, (1 << 30) // (rows * self._size)))

    def take(self, count: int) -> list[Any]:
        return list(itertools.islice(self._next, count))


def products(multiply: Callable[..., jax.Array], x: jax.Array, copies: Copies) -> Turn:
    """One product after another in a single compiled program, as in a model."""
    count = copies.per_turn(len(x))

    @jax.jit
    def chain(x: jax.Array, weights: list[Any]) -> jax.Array:
        for weight in weights[:-1]:
            x = x.at[0, 0].set(multiply(x, weight)[0, 0].astype(x.dtype) * 1e-3)
        return multiply(x, weights[-1])

    def turn() -> float:
        chosen = copies.take(count)
        start = time.perf_counter()
        chain(x, chosen).block_until_ready()
        return (time.perf_counter() - start) / count

    return turn


@functools.cache
def read_loop(streams: int, ahead: int) -> Callable[[int, int], None]:
    """Machine code that does nothing but read memory, in this many places at once."""
    module, host = Module(), processor.host()
    fn, kind = Function(module, "read_all", VOID, PTR, I64), I32 * 16
    start, length = fn.arguments[0], fn.arguments[1] // streams
    seen = Variable(fn.const(kind, 0))
    with fn.loop(length, 256) as offset:
        for stream, line in itertools.product(range(streams), range(0, 256, 64)):
            address = start + (length * stream + offset + line)
            if ahead:
                (address + ahead).prefetch()
            seen.set(seen.get() | address.load(kind))
    start.store(seen.get())
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    return signature(processor.compile_function(module, "read_all", host))


def reads() -> dict[Any, Turn]:
    """Several ways for all cores to read memory, each giving seconds per byte."""
    cores = len(os.sched_getaffinity(0))
    buffers = [jnp.ones(WORKING_SET, jnp.uint8) for _ in range(cores)]
    pool = concurrent.futures.ThreadPoolExecutor(cores)

    def turn(streams: int, ahead: int) -> float:
        loop, addresses = read_loop(streams, ahead), [b.unsafe_buffer_pointer() for b in buffers]
        start = time.perf_counter()
        list(pool.map(loop, addresses, [WORKING_SET] * cores))
        return (time.perf_counter() - start) / (WORKING_SET * cores)

    ways = (1, 8192), (2, 0), (2, 4096)
    return {("read", way): functools.partial(turn, *way) for way in ways}


def byte_dots() -> Turn:
    """Machine code that does nothing but byte dot products; seconds per multiply-add, all cores."""
    module, host, passes = Module(), processor.host(), 100_000
    fn, kind = Function(module, "dots", VOID, PTR), I32 * host.lanes
    memory, buffer = fn.arguments[0], np.ones((13, 16), np.int32)
    factor, *starts = ((memory + 64 * i).load(kind) for i in range(len(buffer)))
    sums = list(map(Variable, starts))
    with fn.loop(passes):
        for cell in sums:
            cell.set(integers.add_products(cell.get(), factor, factor))
    memory.store(add_up(cell.get() for cell in sums))
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(processor.compile_function(module, "dots", host))
    work = passes * len(sums) * 4 * host.lanes * len(os.sched_getaffinity(0))
    return lambda: timeit.timeit(lambda: loop(buffer.ctypes.data), number=1) / work


def against_memory(weights: dict[str, Any], transpose: bool, turns: int) -> None:
    multiply, readers = functools.partial(j4.matmul, transpose=transpose), reads()
    for name, weight in weights.items():
        copies, depth = Copies(weight), weight.shape[transpose]
        ours = {dtype: products(multiply, random((1, depth), dtype), copies) for dtype in TYPES}
        best = race(readers | ours, turns)
        per_byte = min(best[reader] for reader in readers)
        cells = (
            f"{dtype} x: {best[dtype] * 1e6:7.1f} us, {weight.nbytes * per_byte / best[dtype]:4.0%}"
            for dtype in TYPES
        )
        print(f"{name:40}", *cells, f"of {1e-9 / per_byte:.1f} GB/s", sep="  ", flush=True)


def one_row(options: argparse.Namespace) -> None:
    weight = random(options.shape)
    against_memory({str(fmt): j4.quantize(weight, fmt) for fmt in FORMATS}, False, options.turns)


def head(options: argparse.Namespace) -> None:
    for shape, transpose in (((49152, 576), True), ((576, 49152), False)):
        types = (*TYPES, "float16")
        weights = {f"{dtype}{list(shape)}": random(shape, dtype) for dtype in types}
        against_memory(weights, transpose, options.turns)
    packed = j4.quantize(random((576, 49152)), FORMATS[-1])
    against_memory({"int8[576, 49152]": packed}, False, options.turns)


def rows(options: argparse.Namespace) -> None:
    ours = {"int4": j4.INT4, "nf4": j4.NF4}
    copies = {name: Copies(j4.quantize(random(options.shape), f)) for name, f in ours.items()}
    rivals = {"torch": "int4", "bitsandbytes": "nf4"} if options.peers else {}
    ask = start_peers(options.peers) if rivals else print
    for dtype, count in itertools.product(options.types, options.rows):
        x = random((count, options.shape[0]), dtype)
        contenders = {name: products(j4.matmul, x, copies[name]) for name in ours}
        for peer, name in rivals.items():
            request = peer, count, *options.shape, dtype, copies[name].count
            contenders[peer] = functools.partial(ask, *request, copies[name].per_turn(count))
        best = race(contenders, options.turns)
        cells = [f"{name} {seconds * 1e3:7.3f} ms" for name, seconds in best.items()]
        cells += [f"{best[peer] / best[name]:.2f}x {peer}" for peer, name in rivals.items()]
        print(f"{count:4} {dtype:8} rows", *cells, sep="  ", flush=True)


def w4a8(options: argparse.Namespace) -> None:
    """Both sides take float32 x and round it. Symmetric groups of 32 are Q4_0's own format."""
    weight, multiply = random(options.shape), functools.partial(j4.matmul, activations="int8")
    formats = {
        "sym 32": j4.Format(group_size=32, symmetric=True),
        "int4": j4.INT4,
        "nf4": j4.NF4,
        "int8": j4.Format("int8", symmetric=True),
    }
    copies = {name: Copies(j4.quantize(weight, fmt)) for name, fmt in formats.items()}
    peer = options.ggml and Q4Weights(options.ggml, np.asarray(weight), copies["sym 32"].count)
    dots = byte_dots() if processor.host().has_byte_dot else None
    for count in options.rows:
        x = random((count, options.shape[0]))
        contenders = {name: products(multiply, x, copies[name]) for name in formats}
        if peer:
            contenders["ggml"] = peer.products(x, copies["sym 32"].per_turn(count))
        if processor.host().has_byte_dot:
            contenders["peak"] = lambda count=count: dots() * count * weight.size
        best = race(contenders, options.turns)
        cells = (
            f"{name} {t * 1e3:.3f} ms" + (f" ({best['ggml'] / t:.2f}x)" if peer else "")
            for name, t in best.items()
        )
        print(f"{count:4} rows", *cells, sep="  ", flush=True)


def start_peers(python: str) -> Callable[..., float]:
    script = pathlib.Path(__file__).parent / "peers" / "matmul.py"
    pipe = subprocess.PIPE
    process = subprocess.Popen([python, script], stdin=pipe, stdout=pipe, text=True)

    def ask(*request: Any) -> float:
        print(json.dumps(request), file=process.stdin, flush=True)
        seconds = float(process.stdout.readline())
        time.sleep(0.02)  # until OpenMP's threads stop spinning
        return seconds

    return ask


def gradient(options: argparse.Namespace) -> None:
    def in_x(dy: jax.Array, weight: Any) -> jax.Array:
        x = jnp.zeros((len(dy), weight.shape[0]), dy.dtype)
        return jax.vjp(lambda x: j4.matmul(x, weight), x)[1](dy)[0]

    def dense_gradient(dy: jax.Array, weight: jax.Array) -> jax.Array:
        return j4.matmul(dy, weight, transpose=True, implementation="xla")

    for dtype in TYPES:
        weight, dy = random(options.shape, dtype), random((512, options.shape[1]), dtype)
        dense, packed = Copies(weight), Copies(j4.quantize(weight, j4.INT4))
        contenders = {
            "int4": products(in_x, dy, packed),
            "XLA dense": products(dense_gradient, dy, dense),
        }
        best = race(contenders, options.turns)
        print(f"{dtype:8}", *(f"{name} {t * 1e3:.2f} ms" for name, t in best.items()), sep="  ")


def main() -> None:
    parts = {"one-row": one_row, "head": head, "rows": rows, "w4a8": w4a8, "gradient": gradient}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=list(parts))
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096))
    parser.add_argument("--rows", type=int, nargs="+", default=(8, 32, 128, 512))
    # In float32, torch has no vector kernel and bitsandbytes rounds x to bfloat16.
    parser.add_argument("--types", nargs="+", default=["bfloat16"], help="of x, beside the peers")
    parser.add_argument("--avx2", action="store_true", help="keep our kernel from using AVX-512")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--peers", help="the Python of an environment with peers/requirements.txt")
    parser.add_argument("--ggml", type=pathlib.Path, help="the folder that holds libggml-cpu.so")
    options = parser.parse_args()
    if options.avx2:
        narrow = processor.Processor(processor.host().name, frozenset({"avx2", "fma", "f16c"}))
        processor.host = lambda: narrow
    print(f"{len(os.sched_getaffinity(0))} cores, {processor.host().name}, jax {jax.__version__}")
    for name in options.parts or parts:
        print(f"\n{name}")
        parts[name](options)


if __name__ == "__main__":
    main()
