"""Times one product as a model runs it: in a chain of launches, with its weights not in L2."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

COLD_BYTES = 256 << 20
SAMPLE_SECONDS = 0.01


class Chain(NamedTuple):
    """A compiled run of `length` products, one after another. It returns the last lap's results."""

    run: Callable[[], list[Array]]
    length: int

    def microseconds(self, samples: int = 3, seconds: float = SAMPLE_SECONDS) -> float:
        """The median for one product, by the host's clock, so that gaps between launches count."""
        self._seconds(1)
        calls = max(1, int(seconds / self._seconds(1)))
        return 1e6 * statistics.median(self._seconds(calls) for _ in range(samples)) / self.length

    def _seconds(self, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            last = self.run()
        jax.block_until_ready(last)
        return (time.perf_counter() - start) / calls


def cold_copies(weight: Any) -> list[Any]:
    """Separate buffers that together overflow L2 several times."""
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(weight))
    return [jax.tree.map(jnp.copy, weight) for _ in range(max(2, -(-COLD_BYTES // size)))]


def chain(fn: Callable[[Array, Any], Array], x: Array, weights: list[Any]) -> Chain:
    per_lap, laps = (32, 8) if len(x) <= 256 else (2, 2)
    xs = [jnp.copy(x) for _ in range(-(-per_lap // len(weights)))]  # or XLA merges equal products
    result, count = jax.eval_shape(fn, x, weights[0]), len(xs) * len(weights)

    def all_laps(xs: list[Array], weights: list[Any]) -> list[Array]:
        def lap(
            _: Array, state: tuple[list[Array], list[Array]]
        ) -> tuple[list[Array], list[Array]]:
            xs, outputs = lax.optimization_barrier(state[0]), []
            for x in xs:
                for weight in weights:  # the barrier fixes the order, and so the reuse distance
                    x, outputs[-1:] = lax.optimization_barrier((x, outputs[-1:]))
                    outputs.append(fn(x, weight))
            return xs, outputs

        start = [lax.empty(result.shape, result.dtype) for _ in range(count)]
        return lax.fori_loop(0, laps, lap, (xs, start), unroll=False)[1]

    compiled = jax.jit(all_laps).lower(xs, weights).compile()
    return Chain(lambda: compiled(xs, weights), laps * count)
