"""Measures fine-tuning and merging on the CPU, beside PEFT.

    taskset -c 0 python benchmarks/finetune.py [speed] [loss] [merge] [memory] --data FOLDER \\
        [--peers PEERS/bin/python] [--model 135M] [--task e2e|gsm8k] [--format NF4] [--steps 60] \\
        [--seed 0] [--merges nearest data none]

FOLDER holds e2e-dev.csv, gsm8k-train.jsonl and wikitext2-test.txt. Everyone trains rank 16, alpha
32, on batches of 8 examples with Adam at 2e-4. Times are CPU seconds, so use one core.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

import jaxint4 as j4
from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.trees.adapters import without_lora
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.data.batches import pack_all
from jaxint4.data.examples import Example, split
from jaxint4.train.loss import in_training_dtype, mean_loss

PEER = Path(__file__).parent / "peers" / "finetune.py"
TASKS = {"e2e": ("e2e-dev.csv", "mr", "ref"), "gsm8k": ("gsm8k-train.jsonl", "question", "answer")}
MERGES = ("nearest", "data", "none")
RATE, BATCH, HELD_OUT = 2e-4, 8, 192
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(RATE))


class Peer:
    """PEFT in a process of its own."""

    def __init__(self, bench: "Bench", *modes: str | Path) -> None:
        command, pipe = [bench.options.peers, PEER, bench.folder, *modes], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def __call__(self, examples: list[Example], rate: float | None = RATE) -> list[float]:
        """Takes a step, or only scores. Returns seconds, summed loss and peak bytes."""
        rows = [[example.tokens.tolist(), int(example.mask.argmax())] for example in examples]
        print(json.dumps([rate, rows]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, patterns = options, ["*.json", "model*.safetensors"]
        hub_id = options.model if "/" in options.model else f"HuggingFaceTB/SmolLM2-{options.model}"
        self.folder = snapshot_download(hub_id, allow_patterns=patterns)
        self.tokenizer, (name, *columns) = j4.load_tokenizer(self.folder), TASKS[options.task]
        examples = j4.read_examples(options.data / name, self.tokenizer, *columns)
        self.training, self.held_out = split(examples, HELD_OUT)
        self.batches = j4.Batches(self.training, BATCH, steps=options.steps)

    def untrained(self) -> Any:
        base = j4.load(self.folder, format=getattr(j4, self.options.format))
        return j4.add_lora(base, key=jax.random.key(self.options.seed))

    def trained(self) -> Any:
        """Trains on first use, and keeps the result."""
        o, model = self.options, self.options.model.rpartition("/")[2]
        if not (path := o.work / f"{model}-{o.task}-{o.format}-{o.steps}-{o.seed}").exists():
            model, start = self.untrained(), time.process_time()
            j4.save(j4.Trainer(model, OPTIMIZER).fit(self.batches), path)
            print(f"{o.steps} steps took {time.process_time() - start:.0f} s")
        return j4.load(path)

    def steps(self) -> Iterator[list[Example]]:
        rows = self.batches.rows()
        for _ in range(self.batches.steps):
            yield [example for _ in range(self.batches.accumulate) for example in next(rows)]

    def general_text(self, windows: int, length: int) -> np.ndarray:
        text = (self.options.data / "wikitext2-test.txt").read_text()[: 8 * windows * length]
        return np.int32(self.tokenizer.encode(text)[: windows * length]).reshape(windows, length)


def speed(bench: Bench) -> None:
    """Contenders take turns at the same steps. The first compiles, and does not count."""
    peers = {
        f"PEFT, {base}, {batching}": Peer(bench, base, batching, "plain")
        for base in bench.options.bases
        for batching in bench.options.batchings
    }
    rates: dict[str, list[float]] = {name: [] for name in ("jaxint4", *peers)}

    def batches() -> Iterator[Any]:
        rows = iter(bench.batches)
        for examples, _ in zip(bench.steps(), range(bench.options.turns + 1), strict=False):
            tokens = sum(len(example.tokens) for example in examples)
            for name, peer in peers.items():
                rates[name].append(tokens / peer(examples)[0])
            start = time.process_time()
            yield from (next(rows) for _ in range(bench.batches.accumulate))
            rates["jaxint4"].append(tokens / (time.process_time() - start))

    j4.Trainer(bench.untrained(), OPTIMIZER, accumulate=bench.batches.accumulate).fit(batches())
    for name, found in rates.items():
        ratio = np.median(np.divide(rates["jaxint4"], found)[1:])
        print(f"{name}: {np.median(found[1:]):.0f} tokens/s; jaxint4 is {ratio:.2f} times that")


def loss(bench: Bench) -> None:
    """Both start from the same factors and read the same examples. Each rounds its own base."""
    held, tuned = bench.held_out, in_training_dtype(bench.trained())
    before, after = (mean_loss(one, pack_all(held)) for one in (without_lora(tuned), tuned))
    print(f"held-out loss: jaxint4 {before:.4f} -> {after:.4f}", flush=True)
    if not bench.options.peers:
        return
    leaves, start = named_leaves(bench.untrained()), bench.options.work / "start.safetensors"
    save_file({x.names[0]: np.asarray(x.value.a) for x in leaves if is_lora(x.value)}, start)
    peer = Peer(bench, "nf4", "packed", "plain", start)

    def score() -> float:
        total = sum(peer(held[at : at + BATCH], None)[1] for at in range(0, len(held), BATCH))
        return total / sum(example.mask.sum() for example in held)

    before = score()
    for examples in bench.steps():
        peer(examples)
    print(f"held-out loss: PEFT {before:.4f} -> {score():.4f}")


def merge(bench: Bench) -> None:
    model, general = bench.trained(), bench.general_text(8, 512)[:, None]
    before, held = mean_loss(in_training_dtype(model), general), pack_all(bench.held_out)
    base = mean_loss(in_training_dtype(without_lora(model)), held)
    adapter = mean_loss(in_training_dtype(model), held)
    print(f"held-out loss: base {base:.4f}, adapter {adapter:.4f}")
    for name in bench.options.merges:
        data = bench.training if name == "data" else None
        method = "nearest" if name == "nearest" else "best"
        start = time.process_time()
        merged = in_training_dtype(j4.merge_lora(model, data, method=method, report=None))
        seconds, kept = (
            time.process_time() - start,
            (base - mean_loss(merged, held)) / (base - adapter),
        )
        change = math.expm1(mean_loss(merged, general) - before)
        print(f"{name}: {kept:.1%} kept, perplexity {change:+.1%}, {seconds:.0f} s", flush=True)


def memory(bench: Bench) -> None:
    """The peak resident size over loading and two steps of 1,024 tokens. Run it alone."""
    rows = bench.general_text(2, 1024)
    j4.Trainer(bench.untrained(), OPTIMIZER, remat=True).fit(rows[:, None])
    ours = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"jaxint4: {ours / 1e9:.2f} GB", flush=True)
    if bench.options.peers:
        peer = Peer(bench, "nf4", "padded", "remat")
        theirs = [peer([Example(row, np.arange(1024) > 0)])[2] for row in rows][-1]
        print(f"PEFT: {theirs / 1e9:.2f} GB; jaxint4 takes {ours / theirs:.2f} of that")


def main() -> None:
    parts = {part.__name__: part for part in (memory, speed, loss, merge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--model", default="135M", help="a size of SmolLM2, or a hub id")
    parser.add_argument("--task", default="e2e", choices=TASKS)
    parser.add_argument("--format", default="NF4", choices=["NF4", "INT4"])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0, help="for the adapters' start")
    parser.add_argument("--merges", nargs="+", choices=MERGES, default=MERGES)
    parser.add_argument("--bases", nargs="+", default=["nf4", "dense"], help="PEFT's, for speed")
    parser.add_argument("--batchings", nargs="+", default=["padded", "packed"])
    parser.add_argument("--turns", type=int, default=5, help="steps timed for speed")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "jaxint4-tuned"))
    options = parser.parse_args()
    if not options.peers and "speed" in options.parts:
        sys.exit("speed needs --peers.")
    bench = Bench(options)
    for name in filter(options.parts.__contains__, parts):
        parts[name](bench)


if __name__ == "__main__":
    main()
