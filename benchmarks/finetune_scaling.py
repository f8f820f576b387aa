"""How fine-tuning's cost grows, on random weights. Times are CPU seconds, so use one core.

python -m benchmarks.finetune_scaling --layers 32 --tokens 64 --hidden 128
python -m benchmarks.finetune_scaling --layers 2 --tokens 8192 [--example-tokens 256]
"""

import argparse
import resource
import time
from collections.abc import Iterator

import numpy as np
import optax

import jaxint4 as j4
from benchmarks.accelerator.model import random_model
from jaxint4.models.config import Config
from jaxint4.models.stages.attention import SelfAttention
from jaxint4.models.stages.mlp import GatedMLP
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.rope import Rope

VOCAB, HEAD, STEPS = 4096, 64, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--hidden", type=int, default=576)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048], help="in a row, rising")
    parser.add_argument("--example-tokens", type=int, help="by default, one example fills a row")
    options = parser.parse_args()
    heads = options.hidden // HEAD
    attention = Attention(heads, max(heads // 3, 1), HEAD, HEAD**-0.5, Rope(5e5))
    mlp = GatedMLP(hidden=options.hidden, intermediate=3 * options.hidden)
    blocks = ((SelfAttention(hidden=options.hidden, attention=attention), mlp),) * options.layers
    base = random_model(j4.NF4, Config("llama", VOCAB, max(options.tokens), blocks))
    for tokens in options.tokens:
        measure(base, tokens, options.example_tokens or tokens)


def measure(base: j4.Model, tokens: int, example_tokens: int) -> None:
    places, times = np.arange(tokens)[None], [time.process_time()]

    def batches() -> Iterator[dict[str, np.ndarray]]:
        for _ in range(STEPS):
            yield {"tokens": places % VOCAB, "segments": 1 + places // example_tokens}
            times.append(time.process_time())

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-4))
    j4.Trainer(j4.add_lora(base), optimizer, remat=True).fit(batches())
    first, *later = np.diff(times)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{tokens} tokens: first step {first:.1f} s, then {min(later):.3f} s; peak {peak:.2f} GB")


if __name__ == "__main__":
    main()
