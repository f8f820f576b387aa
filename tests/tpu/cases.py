"""Products that between them reach every branch of the kernel."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxint4 as j4
from jaxint4.ops.matmul import tpu
from jaxint4.ops.matmul.groups import Grouped, edges_of
from jaxint4.ops.matmul.product import Product
from pallas_kernels.tpu.plan import plan_for

F = j4.Format


class Case(NamedTuple):
    """`blocks` is rows, panels, slabs and turn: small, so that a small matrix takes several."""

    fmt: j4.Format
    shape: tuple[int, int, int]
    transposed: bool = False
    chip: str = "v5e"
    blocks: tuple[int, int, int, int] | None = None
    dtype: Any = jnp.bfloat16
    scales: Any = None

    def __str__(self):
        way = "back" if self.transposed else "forward"
        types = " ".join(np.dtype(kind).name for kind in (self.dtype, self.scales) if kind)
        return f"{self.fmt} {self.shape} {way} {self.chip} {types}"

    @property
    def product(self):
        return Product(self.transposed, np.dtype(self.dtype))

    def operands(self):
        rows, inputs, outputs = self.shape
        rng = np.random.default_rng(0)
        # Each group has its own size and centre, so a scale read from the wrong place shows.
        by_group = rng.uniform(0.2, 1, (2, -(-inputs // 32), outputs)).repeat(32, 1)[:, :inputs]
        dense = (rng.normal(size=(inputs, outputs)) + 2 * by_group[0] - 1) * by_group[1] / 16
        weight = j4.quantize(np.float32(dense), self.fmt)
        if self.scales:  # with bits that bfloat16 lacks
            scales = weight.scales.astype(np.float32) * rng.uniform(1, 1.2, weight.scales.shape)
            weight = dataclasses.replace(weight, scales=scales.astype(self.scales))
        x = rng.normal(0.5, 1, (rows, outputs if self.transposed else inputs))
        return x.astype(self.dtype), weight

    def precision(self):
        return jax.default_matmul_precision("highest" if self.dtype == jnp.float32 else None)

    def plan(self, x, weight, chip=None):
        with self.precision():
            plan = plan_for(tpu.describe(x, weight, self.product), chip or tpu.chip_of(self.chip))
        sizes = zip(("rows", "panels", "slabs", "turn"), self.blocks or (), strict=False)
        return dataclasses.replace(plan, **dict(sizes))

    def check(self, result, x, weight):
        matrix = np.float64(j4.dequantize(weight, jnp.float32))
        wanted = np.float64(x) @ (matrix.T if self.transposed else matrix)
        assert (result.shape, result.dtype) == (wanted.shape, self.dtype)
        tolerance = 2e-5 if self.dtype == jnp.float32 else 8e-3
        np.testing.assert_allclose(np.float64(result), wanted, atol=tolerance * abs(wanted).max())


SYMMETRIC = F(group_size=128, symmetric=True)
RAGGED = (16, 2, 2, 1)
CASES = [
    Case(SYMMETRIC, (1, 512, 256), chip="v6e"),
    Case(j4.INT4, (20, 330, 300), blocks=RAGGED),
    Case(j4.INT4, (20, 330, 300), True, "v6e", RAGGED),
    Case(j4.NF4, (3, 700, 300), chip="v4", blocks=(8, 2, 4, 2)),
    Case(j4.NF4, (20, 330, 300), True, blocks=RAGGED, dtype=jnp.float32),
    Case(F(group_size=32, double_quant="fp8"), (8, 256, 128), chip="v6e"),
    Case(F(group_size=32, symmetric=True, double_quant="int8"), (40, 200, 37), chip="v6e"),
    Case(F("fp4", 128), (130, 256, 130), chip="v5p", dtype=jnp.float16),
    Case(F(group_size=None), (2, 200, 37), scales=jnp.float32),
    Case(F(group_size=384), (2, 1024, 64), True, scales=jnp.float16),
    Case(F(group_size=128), (70, 256, 64), chip="v6e", scales=jnp.float16),
    Case(F("int8", 64), (5, 330, 130), blocks=RAGGED, dtype=jnp.float32),
    Case(F("int8", None, True), (17, 65, 3), True),
]


def grouped_product(transposed):
    """Returns a function that takes `interpret`, its operands, and the dense result."""
    rng, sizes = np.random.default_rng(0), np.array([0, 37, 3, 0])
    stack = j4.quantize(np.float32(rng.normal(0, 0.1, (4, 300, 200))), j4.NF4)
    x = rng.normal(size=(40, 200 if transposed else 300)).astype(jnp.bfloat16)
    dense = np.float32(stack.dequantize())[np.repeat(range(4), sizes)]
    product = Product(transposed, np.dtype("float32"))

    def run(x, stack, interpret=False):
        weight = Grouped(stack, edges_of(sizes, 40))
        return tpu.run(x, weight, product, tpu._plan(x, weight, product), interpret)

    return (
        run,
        (x, stack),
        np.einsum("rn,rkn->rk" if transposed else "rk,rkn->rn", np.float32(x), dense),
    )
