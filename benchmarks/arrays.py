"""Times the eager operations on one weight: `python benchmarks/arrays.py`."""

import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxint4 as j4

# Shape, and the axis that groups lie along.
WEIGHTS = [((576, 1536), 0), ((2048, 8192), 0), ((8192, 8192), 0), ((49152, 2048), 1)]


def first_and_best(call: Callable[[], object]) -> str:
    """Milliseconds for the first call, which compiles, and for the best of five more."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(1e3 * (time.perf_counter() - start))
    return f"{times[0]:.0f} / {min(times[1:]):.3g}"


def main() -> None:
    print(
        "| bfloat16 weight | format | quantize | dequantize | with_layout | take 512 | matmul |",
        end="",
    )
    print(" fake_quantize |")
    for shape, axis in WEIGHTS:
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        weight = jnp.asarray(values.astype(jnp.bfloat16))
        x, channels = jnp.ones((1, shape[axis])), jnp.arange(512) * 3
        for name, fmt in {"INT4": j4.INT4, "NF4": j4.NF4}.items():
            quantize = partial(j4.quantize, weight, fmt, axes=axis)
            cells = [first_and_best(quantize)]
            packed = quantize()
            calls = [
                partial(j4.dequantize, packed),
                partial(packed.with_layout, "tiles" if packed.layout == "panels" else "panels"),
                partial(packed.take, channels),
                partial(j4.matmul, x, packed, transpose=axis == 1),
                partial(j4.fake_quantize, weight, fmt, axes=axis),
            ]
            cells += map(first_and_best, calls)
            print(f"| {shape[0]}x{shape[1]} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
