"""What rotation costs a model in speed: `python benchmarks/rotation.py [MODEL]`."""

import sys
import time

import jax
import numpy as np

import jaxint4 as j4
from jaxint4.generation.decoding import decode
from jaxint4.generation.sampling import Sampler

ROUNDS, STEPS, PROMPT = 8, 32, 512


def seconds(model: j4.Model) -> tuple[float, float]:
    """For one decoded token, and for the blocks' pass over a prompt."""
    begin = time.perf_counter()
    list(decode(model, [[1]], STEPS, Sampler(0.0)))
    start = time.perf_counter()
    jax.block_until_ready(model.hidden(np.ones((1, PROMPT), int)))
    return (start - begin) / STEPS, time.perf_counter() - start


def main() -> None:
    original = j4.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M")
    models = {block: j4.quantize(original, j4.Format(rotation=block)) for block in (None, 16, 64)}
    best = np.min([list(map(seconds, models.values())) for _ in range(ROUNDS)], axis=0)
    print(f"| rotation | one token, ms | {PROMPT}-token prompt, ms |")
    for block, row in zip(models, best, strict=True):
        cells = (f"{1e3 * t:.2f} ({t / plain:.3f})" for t, plain in zip(row, best[0], strict=True))
        print(f"| {block} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
