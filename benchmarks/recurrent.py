"""Times a model of Qwen3.5-0.8B's shape on the CPU, with random INT4 weights.

python -m benchmarks.recurrent
"""

import dataclasses
import time

import numpy as np

import jaxint4 as j4
from benchmarks.accelerator.model import bytes_per_token, random_model
from benchmarks.cpu_matmul import reads
from jaxint4.generation.decoding import decode
from jaxint4.generation.sampling import Sampler
from jaxint4.models.families import parse_config

QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def seconds(model: j4.Model, length: int, steps: int) -> tuple[float, float]:
    """To the first token, and for each later one."""
    times = [time.perf_counter()]
    times += [time.perf_counter() for _ in decode(model, [range(length)], steps + 1, Sampler())]
    return times[1] - times[0], (times[-1] - times[1]) / max(steps, 1)


def main() -> None:
    model = random_model(j4.INT4, parse_config(QWEN3_5))
    model, ways = dataclasses.replace(model, dtype=np.dtype("float32")), reads().values()
    turns = [(seconds(model, 16, 32)[1], min(way() for way in ways)) for _ in range(5)]
    step, per_byte = np.min(turns, 0)
    share = bytes_per_token(model) * per_byte / step
    print(
        f"{1 / step:.1f} tokens/s: {share:.0%} of the {1e-9 / per_byte:.0f} GB/s that can be read"
    )

    config = dataclasses.replace(model.config, blocks=model.config.blocks[:3])
    delta_nets = dataclasses.replace(model, layers=model.layers[:3], config=config)
    for length in (512, 2048, 8192):
        took = min(seconds(delta_nets, length, 0)[0] for _ in range(2))
        print(f"three delta-net layers, {length} tokens: {1e3 * took / length:.2f} ms for each")


if __name__ == "__main__":
    main()
