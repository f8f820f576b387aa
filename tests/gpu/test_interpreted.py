"""Numerics and races of the GPU kernels, in the interpreter."""

import functools

import jax
import pytest

# The interpreter only prints the races that it finds, and has no public way to ask for them.
from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import get_races

from jaxint4.ops.matmul import gpu
from pallas_kernels.gpu.mosaic import Target
from tests.gpu import attention_cases
from tests.gpu.cases import CASES

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the device runs these")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_product_matches_the_dense_one_without_races(case):
    x, weights = case.operands()
    plan = case.plan(x, weights, Target(case.sm, cores=2, interpret=True))
    result = jax.jit(functools.partial(gpu.run, product=case.product(), plan=plan))(x, weights)
    case.check(result, x, weights)
    assert not get_races().races_found


@pytest.mark.parametrize("case", attention_cases.CASES[:4], ids=str)
def test_attention_matches_numpy(case, monkeypatch):
    monkeypatch.setattr(gpu.device, "current_target", lambda: Target(cores=8, interpret=True))
    case.check()
    assert not get_races().races_found
