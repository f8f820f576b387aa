"""The kernel on a real TPU, beside NumPy."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxint4 as j4
from jaxint4.ops.matmul import tpu
from tests.tpu.cases import CASES, Case

pytestmark = [
    pytest.mark.skipif(tpu.local_tpu() is None, reason="needs a TPU"),
    pytest.mark.filterwarnings("error::jaxint4.SlowPathWarning"),
]
LARGE = [
    Case(case.fmt, (rows, 4096, 1408), transposed, scales=case.scales)
    for case in CASES
    for rows, transposed in ((1, False), (600, False), (600, True))
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_small_blocks(case):
    x, weight = case.operands()
    plan = case.plan(x, weight, tpu.current_chip())
    result = jax.jit(functools.partial(tpu.run, product=case.product, plan=plan))(x, weight)
    case.check(result, x, weight)


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_a_layer(case):
    x, weight = case.operands()
    assert j4.explain(x, weight, transpose=case.transposed).implementation == "tpu"
    case.check(j4.matmul(x, weight, transpose=case.transposed), x, weight)


@pytest.mark.parametrize("by_inputs", [(), "*"])
def test_all_chips_together(by_inputs):
    case = Case(j4.NF4, (32, 2048, 2048))
    x, weight = case.operands()
    spread = j4.shard(weight, j4.make_mesh(model=-1), by_inputs=by_inputs)
    result, pull_back = jax.vjp(lambda x: j4.matmul(x, spread), jnp.asarray(x))
    case.check(result, x, weight)
    case._replace(transposed=True).check(pull_back(result)[0], result, weight)
