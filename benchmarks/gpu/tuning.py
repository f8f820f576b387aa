"""Times the cost model's best few tilings for each product, and keeps the winners in the table."""

import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import jax

import jaxint4 as j4
from benchmarks.accelerator import products
from benchmarks.accelerator.cases import Case
from benchmarks.gpu import workers
from jaxint4.ops.matmul import gpu
from pallas_kernels.gpu import tiling
from pallas_kernels.gpu.plan import Plan, Problem, Tiling


def tune(cases: list[Case], tries: int) -> Iterator[dict[str, Any]]:
    target = gpu.device.current_target()
    jobs: list[tuple[Case, Tiling | str]] = []
    for case in cases:
        plans = sorted(set(tiling.candidates(_problem(case), target)), key=tiling.estimated_cycles)
        jobs += [(case, plan.tiling) for plan in plans[: tries if case.rows <= 256 else 2]]
        jobs += [(case, tiling.DENSE)] * (case.rows > 256)
    table, fastest = json.loads(tiling.TABLE.read_text()), {}
    for (case, how), result in workers.measure_all(_prepare, jobs):
        key = tiling.table_key(_problem(case), target)
        if result.get("us", math.inf) < fastest.get(key, math.inf):
            fastest[key], table[key] = result["us"], how
            _write_table(table)
        yield {**case._asdict(), "by": how, **result}


@functools.cache
def _problem(case: Case) -> Problem:
    return gpu.describe(jax.eval_shape(case.x), (case.abstract_weight(),), case.product)


def _prepare(job: tuple[Case, Tiling | str]) -> products.Measure:
    case, how = job

    def multiply(x: jax.Array, weight: j4.QuantizedArray) -> jax.Array:
        if not isinstance(how, Tiling):
            return j4.matmul(x, weight, transpose=case.transposed, implementation="xla")
        plan = Plan(_problem(case), how, gpu.device.current_target())
        return gpu.run(x, (weight,), case.product, plan)

    chain = products.checked_chain(multiply, case, case.weights())
    return lambda: {"us": round(chain.microseconds(samples=3, seconds=0.005), 2)}


def _write_table(table: dict[str, Any]) -> None:
    lines = (f"  {json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table))
    draft = tiling.TABLE.with_suffix(".tmp")
    draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draft.replace(tiling.TABLE)
