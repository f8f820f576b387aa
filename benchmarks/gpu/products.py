"""Times products: candidate tilings for the table, and then `matmul` as users call it."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxint4 as j4
from benchmarks.gpu import timing, workers
from benchmarks.gpu.cases import Case
from jaxint4.ops import gpu, proof
from pallas_kernels.gpu import tiling
from pallas_kernels.gpu.plan import Plan, Tiling


def tune(cases: list[Case], tries: int) -> Iterator[dict[str, Any]]:
    """Times the cost model's best few for each case, and keeps the winners in the table."""
    target = gpu.device.current_target()
    jobs: list[tuple[Case, Tiling | str]] = []
    for case in cases:
        plans = sorted(set(tiling.candidates(case.problem(), target)), key=tiling.estimated_cycles)
        jobs += [(case, plan.tiling) for plan in plans[: tries if case.rows <= 256 else 2]]
        jobs += [(case, tiling.DENSE)] * (case.rows > 256)
    table, fastest = json.loads(tiling.TABLE.read_text()), {}
    for (case, how), result in workers.measure_all(_prepare, jobs):
        key = tiling.table_key(case.problem(), target)
        if result.get("us", float("inf")) < fastest.get(key, float("inf")):
            fastest[key], table[key] = result["us"], how
            _write_table(table)
        yield {**case._asdict(), "by": how, **result}


def benchmark(cases: list[Case]) -> Iterator[dict[str, Any]]:
    jobs = [(case, "jaxint4") for case in cases]
    jobs += [(case, "xla bfloat16") for case in cases if case.format == cases[0].format]
    for (case, how), result in workers.measure_all(_prepare, jobs):
        yield {**case._asdict(), "by": how, **result}


def _prepare(job: tuple[Case, Tiling | str]) -> workers.Measure:
    case, how = job
    x, weights = case.x(), case.weights(dense=how == "xla bfloat16")
    multiply = functools.partial(j4.matmul, transpose=case.transposed)
    portable = functools.partial(multiply, implementation="xla")
    if isinstance(how, Tiling):
        plan = Plan(case.problem(), how, gpu.device.current_target())
        chain = timing.chain(lambda x, w: gpu.run(x, (w,), case.product, plan), x, weights)
    else:
        chain = timing.chain(portable if how == tiling.DENSE else multiply, x, weights)
    if not _distance(chain.run()[-1], portable(x, weights[0])) < proof.TOLERANCE:
        raise ValueError("its result disagrees with the XLA path's")
    effort = (3, 0.005) if isinstance(how, Tiling) else (5, 0.02)
    return lambda: {"us": round(chain.microseconds(*effort), 2)}


@jax.jit
def _distance(result: jax.Array, expected: jax.Array) -> jax.Array:
    result, expected = result.astype(jnp.float32), expected.astype(jnp.float32)
    return (jnp.linalg.norm(result - expected, axis=1) / jnp.linalg.norm(expected, axis=1)).max()


def _write_table(table: dict[str, Any]) -> None:
    lines = (f"  {json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table))
    draft = tiling.TABLE.with_suffix(".tmp")
    draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draft.replace(tiling.TABLE)
