"""Counts the kernel's vector operations for each 8,192 weights. It needs no TPU.

python -m benchmarks.tpu.operations /path/to/a/python/with/jax-0.8.1
"""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxint4 as j4
from benchmarks.tpu import abstract, layout_passes
from jaxint4.ops.matmul import tpu
from jaxint4.ops.matmul.product import Product
from pallas_kernels.tpu.plan import SLAB, Plan, plan_for

WEIGHTS, SHAPE = 8192, (4096, 4096)
FORMATS = [
    j4.Format(group_size=128, symmetric=True),
    j4.Format(group_size=128),
    j4.INT4,
    j4.Format(group_size=32),
    j4.Format(group_size=None, symmetric=True),
    j4.NF4,
    j4.Format("int8", 64, symmetric=True),
]
# Bytes a second are JAX's figures. The clocks, and four operations a cycle, are assumptions.
SLOTS_PER_BYTE = {"v5e": 4 * 1.5e9 / 820e9, "v6e": 4 * 1.75e9 / 1640e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter with jax and jaxlib 0.8.1")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--detail", action="store_true", help="list the loop's operations")
    args = parser.parse_args()

    columns = list(itertools.product(SLOTS_PER_BYTE, args.rows))
    print("| format | budget | " + " | ".join(f"{c}, {m} rows" for c, m in columns) + " |")
    print("|---" * (len(columns) + 2) + "|")
    for fmt in FORMATS:
        plans, kernels = zip(*(lowered(fmt, *at) for at in columns), strict=True)
        counts = layout_passes.count(args.python, list(kernels))
        size = WEIGHTS * fmt.bits_per_weight(SHAPE[0]) / 8
        budget = " / ".join(f"{size * slots:.0f}" for slots in SLOTS_PER_BYTE.values())
        cells = (f"{per_weights(*pair):.1f}" for pair in zip(plans, counts, strict=True))
        print(f"| {fmt} | {budget} | {' | '.join(cells)} |", flush=True)
        if args.detail:
            print(*(found["loop"] for found in counts), sep="\n")


def lowered(fmt: j4.Format, chip: str, rows: int) -> tuple[Plan, tuple[str, int]]:
    x = jax.ShapeDtypeStruct((rows, SHAPE[0]), jnp.bfloat16)
    weight, product = abstract.weight(*SHAPE, fmt), Product(False, np.dtype(jnp.bfloat16))
    plan = plan_for(tpu.describe(x, weight, product), tpu.chip_of(chip))
    run = functools.partial(tpu.run, product=product, plan=plan)
    return plan, (abstract.lower(run, abstract.mesh_of(chip), x, weight), plan.chip.generation)


def per_weights(plan: Plan, counts: dict[str, dict[str, int]]) -> float:
    """Includes the work outside the loop: decoding scales, and writing the result."""
    if "refused" in counts:
        raise RuntimeError(f"The layout passes refuse {plan}: {counts['refused']}")
    loop, once = (sum(counts[where].values()) for where in ("loop", "once"))
    each_slab = loop / plan.turn + once / plan.problem.slabs
    return each_slab * WEIGHTS / (SLAB * plan.columns)


if __name__ == "__main__":
    main()
