"""Compiles a product, checks it, and returns the function that times it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxint4 as j4
from benchmarks.accelerator import timing
from benchmarks.accelerator.cases import Case
from jaxint4.ops import proof

Measure = Callable[[], dict[str, Any]]
OURS, DENSE = "jaxint4", "xla bfloat16"


def jobs(cases: list[Case]) -> list[tuple[Case, str]]:
    """Every case, and the dense product once for each shape and number of rows."""
    dense = [(case, DENSE) for case in cases if case.format == cases[0].format]
    return [(case, OURS) for case in cases] + dense


def prepare(job: tuple[Case, str]) -> Measure:
    """`matmul`, as users call it."""
    case, how = job
    multiply = functools.partial(j4.matmul, transpose=case.transposed)
    chain = checked_chain(multiply, case, case.weights(dense=how == DENSE))
    return lambda: {"us": round(chain.microseconds(samples=5, seconds=0.02), 2)}


def checked_chain(
    multiply: Callable[..., jax.Array], case: Case, weights: list[Any]
) -> timing.Chain:
    x = case.x()
    chain = timing.chain(multiply, x, weights)
    expected = j4.matmul(x, weights[0], transpose=case.transposed, implementation="xla")
    if not _distance(chain.run()[-1], expected) < proof.TOLERANCE:
        raise ValueError("its result disagrees with the XLA path's")
    return chain


@jax.jit
def _distance(result: jax.Array, expected: jax.Array) -> jax.Array:
    result, expected = result.astype(jnp.float32), expected.astype(jnp.float32)
    return (jnp.linalg.norm(result - expected, axis=1) / jnp.linalg.norm(expected, axis=1)).max()
