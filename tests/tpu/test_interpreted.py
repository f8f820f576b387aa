"""The kernel in the TPU interpreter, which fills unwritten memory with NaN and checks bounds."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import jaxint4 as j4
from jaxint4.ops.matmul import tpu
from tests.tpu.cases import CASES, Case, grouped_product

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="the interpreter needs a CPU"
)


def interpret(case, x, weight):
    options = {"plan": case.plan(x, weight), "interpret": pltpu.InterpretParams()}
    return jax.jit(functools.partial(tpu.run, product=case.product, **options))(x, weight)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_product_matches_the_dense_one(case):
    x, weight = case.operands()
    case.check(interpret(case, x, weight), x, weight)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_grouped_product_matches_the_dense_one(transposed):
    run, operands, expected = grouped_product(transposed)
    found = jax.jit(functools.partial(run, interpret=pltpu.InterpretParams()))(*operands)
    np.testing.assert_allclose(found, expected, atol=0.03)


def test_every_float16_scale_gives_the_same_weight():
    case = Case(j4.Format(group_size=32, symmetric=True), (8, 2048, 1024), dtype=jnp.float32)
    ones = j4.quantize(np.ones((2048, 1024), np.float32), case.fmt)
    scales = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(16, 64, 64)
    finite = np.where(np.isfinite(scales), scales, 0)
    finite[0, 5, 7] = np.nan
    weight = dataclasses.replace(ones, scales=finite)
    first_of_each_group = np.eye(2048, dtype=np.float32)[::32]
    wanted = 7 * np.float32(finite).swapaxes(0, 1).reshape(64, 1024)
    wanted[:, 7] = np.nan
    np.testing.assert_array_equal(interpret(case, first_of_each_group, weight), wanted)
