"""The products that are interpreted, compiled to machine code and, given a GPU, run."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxint4 as j4
from jaxint4.ops.matmul import gpu
from jaxint4.ops.matmul.groups import Grouped, edges_of
from jaxint4.ops.matmul.product import Product
from pallas_kernels.gpu import tiling
from pallas_kernels.gpu.plan import Plan, Tiling

SYMMETRIC = j4.Format(group_size=128, symmetric=True)
FINE = j4.Format(group_size=32, double_quant="int8")
FP4 = j4.Format("fp4", 128, double_quant="fp8")
INT8 = j4.Format("int8", 64)
INT8_CHANNELS = j4.Format("int8", None, symmetric=True)
COARSE = j4.Format(group_size=512, double_quant="int8")
FORMATS = [j4.INT4, j4.NF4, SYMMETRIC, FINE, FP4, INT8, INT8_CHANNELS, COARSE]


class Case(NamedTuple):
    fmt: j4.Format
    rows: int
    inputs: int
    outputs: tuple[int, ...]
    tiling: Tiling | None = None  # None: the library's own choice
    transposed: bool = False
    dtype: str = "bfloat16"
    sm: int = 90
    sigma: float = 0.02
    sizes: tuple[int, ...] = ()  # of the groups, in a grouped product

    def __str__(self):
        shape = f"{self.rows}x{self.inputs}x{'+'.join(map(str, self.outputs))}"
        shape += "T" * self.transposed + f" in {len(self.sizes)} groups" * bool(self.sizes)
        return f"sm{self.sm} {self.fmt} {shape} {self.dtype}"

    def operands(self):
        rng = np.random.default_rng(0)

        def weight(outputs):  # groups of unlike size, so that a misplaced scale shows
            spread = rng.uniform(0.3, 3, (-(-self.inputs // 32), outputs)).repeat(32, 0)
            dense = rng.normal(0, self.sigma, (self.inputs, outputs)) * spread[: self.inputs]
            return j4.quantize(dense.astype(np.float32), self.fmt)

        width = self.outputs[0] if self.transposed else self.inputs
        x = rng.normal(0, min(0.02 / self.sigma, 1e4), (self.rows, width))
        weights = tuple(map(weight, self.outputs * (len(self.sizes) or 1)))
        x = jnp.asarray(x.astype(jnp.dtype(self.dtype)))
        if not self.sizes:
            return x, weights
        stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
        return x, (Grouped(stack, edges_of(np.array(self.sizes), self.rows)),)

    def product(self):
        return Product(self.transposed, jnp.dtype(self.dtype))

    def plan(self, x, weights, target):
        problem = gpu.describe(x, weights, self.product())
        return (
            Plan(problem, self.tiling, target) if self.tiling else tiling.plan_for(problem, target)
        )

    def check(self, result, x, weights):
        if self.sizes:
            stack = np.float64(j4.dequantize(weights[0].stack))
        else:
            stack = np.hstack([np.float64(j4.dequantize(weight)) for weight in weights])[None]
        runs = zip(
            np.split(np.float64(x), np.cumsum(self.sizes[:-1], dtype=int)), stack, strict=True
        )
        expected = np.vstack([run @ (w.T if self.transposed else w) for run, w in runs])
        assert (result.shape, result.dtype) == (expected.shape, x.dtype)
        errors = np.linalg.norm(np.float64(result) - expected, axis=1)
        limit = 5e-3 if self.dtype == "bfloat16" else 1e-3
        assert (errors / np.linalg.norm(expected, axis=1)).max() < limit


CASES = [
    Case(j4.INT4, 1, 1536, (100,), Tiling(8, slices=2, stages=2)),
    Case(SYMMETRIC, 20, 1100, (192,), Tiling(16, teams=2, split=2, stages=2)),
    Case(j4.NF4, 3, 512, (128, 64, 37), Tiling(8, teams=2, slices=2)),
    Case(FINE, 16, 768, (64,), Tiling(16, stages=2), dtype="float16", sigma=1e-6),
    Case(j4.INT4, 16, 2048, (256,), Tiling(16, teams=2, slices=2, split=2, stages=2)),
    Case(FP4, 130, 512, (256,), Tiling(128, width=2, teams=2, stages=2)),
    Case(INT8, 5, 300, (64,), dtype="float32"),
    Case(INT8_CHANNELS, 2, 512, (70, 64), dtype="float16"),
    Case(COARSE, 8, 1280, (64,), Tiling(8, split=2)),
    Case(j4.INT4, 9, 300, (330,), Tiling(16, 2, 2, depth=2, stages=2), transposed=True),
    Case(j4.NF4, 130, 256, (128,), Tiling(128, 2, 2, depth=2), transposed=True),
    Case(FINE, 1, 512, (200,), Tiling(8, 1, 4, split=2), transposed=True),
    Case(SYMMETRIC, 4, 512, (128,), transposed=True, dtype="float16"),
    Case(INT8, 4, 256, (128,), transposed=True),
    Case(j4.NF4, 3, 1024, (64, 64), Tiling(8, split=2), sm=80),
    Case(j4.INT4, 20, 256, (192,), transposed=True, sm=80),
    Case(INT8, 16, 768, (64,), dtype="float16", sm=89),
    Case(j4.INT4, 16, 1024, (128,), Tiling(16, teams=2, split=2), sm=100),
    Case(FP4, 5, 768, (64,), Tiling(8, slices=2, stages=2), sm=120),
    Case(j4.INT4, 3, 512, (192,), sizes=(0, 1, 0, 2)),
    Case(j4.NF4, 40, 256, (100,), transposed=True, sizes=(33, 0, 7)),
    Case(j4.INT4, 12, 512, (64,), sm=80, sizes=(0, 11, 1)),
    Case(j4.NF4, 5, 256, (128,), sm=120, sizes=(4, 0, 1)),
]
