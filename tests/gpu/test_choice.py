"""Which path a product takes on a GPU, decided and lowered here without one."""

import functools
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.ops import proof
from jaxint4.ops.matmul import gpu
from jaxint4.ops.matmul.api import matmuls
from jaxint4.ops.matmul.product import Product
from pallas_kernels.gpu import tiling
from pallas_kernels.gpu.mosaic import Target
from pallas_kernels.gpu.plan import Tiling
from tests.gpu import attention_cases
from tests.gpu.cases import CASES, FORMATS

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="pretends to be on a GPU")
FORWARD = Product(False, np.dtype(jnp.bfloat16))


def operands(fmt=j4.INT4, rows=4, inputs=1024, outputs=512, dtype=jnp.bfloat16):
    weight = jax.eval_shape(lambda: j4.quantize(jnp.zeros((inputs, outputs)), fmt))
    return jax.ShapeDtypeStruct((rows, inputs), dtype), weight


def launches(fn, *args):
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return text.count("custom_call @mosaic_gpu")


def test_a_named_kernel_lowers_for_cuda_forward_and_back():
    def loss(x, weight):
        return jnp.square(j4.matmul(x, weight, implementation="gpu")).sum()

    assert launches(jax.grad(loss), *operands(j4.NF4)) == 2


@pytest.mark.parametrize("case", [case for case in CASES if case.sm == 90], ids=str)
def test_each_product_lowers(case):
    x, weights = case.operands()
    fn = functools.partial(gpu.run, product=case.product(), plan=case.plan(x, weights, Target()))
    assert launches(fn, x, weights) == 1


@pytest.mark.parametrize("case", attention_cases.CASES[:2], ids=str)
def test_attention_lowers(case):
    assert launches(case.attend, *case.operands()) == 2


def test_weights_that_share_an_input_share_a_launch():
    x, weight = operands()
    assert launches(matmuls, x, [weight, operands(outputs=128)[1], weight]) == 1


def test_a_group_size_without_a_kernel_warns_or_raises():
    x, weight = operands(j4.Format(group_size=48))
    with pytest.warns(j4.SlowPathWarning, match="not 48"):
        assert launches(j4.matmul, x, weight) == 0
    with pytest.raises(ValueError, match="not 48"):
        launches(functools.partial(j4.matmul, implementation="gpu"), x, weight)


def test_float32_is_never_rounded_more_than_xla_would():
    x, weight = operands(dtype=jnp.float32)
    assert "TF32" in gpu.choose(x, (weight,), FORWARD).reason
    with jax.default_matmul_precision("highest"):
        assert gpu.choose(x, (weight,), FORWARD).implementation == "xla"


def test_the_table_decides_where_it_has_the_shape(monkeypatch):
    x, weight = operands()
    problem = gpu.describe(x, (weight,), FORWARD)
    key = tiling.table_key(problem, Target())
    monkeypatch.setattr(tiling, "_table", lambda: {key: [8, 1, 2, 1, 1, 2, 2]})
    assert tiling.plan_for(problem, Target()).tiling == Tiling(8, teams=2, split=2, stages=2)
    monkeypatch.setattr(tiling, "_table", lambda: {key: "dense"})
    choice = gpu.choose(x, (weight,), FORWARD)
    assert (choice.implementation, choice.fallback) == ("xla", False)
    assert "dense product is faster" in choice.reason


def test_the_shipped_table_is_well_formed():
    for key, entry in json.loads(tiling.TABLE.read_text()).items():
        assert entry == "dense" or Tiling(*entry).rows % 8 == 0, key


@pytest.mark.parametrize("sm", [80, 86, 90, 100, 120])
def test_the_rule_has_a_tiling_for_every_shape(sm):
    rng = np.random.default_rng(sm)
    for fmt in FORMATS:
        rows, inputs, outputs = (int(2 ** rng.uniform(0, most)) for most in (14, 15, 17))
        x, weight = operands(fmt, rows, inputs, outputs)
        for transposed in (False, True):
            problem = gpu.describe(x, (weight,), Product(transposed, np.dtype("float32")))
            plan = tiling.plan_for(problem, Target(sm))
            assert tiling.shared_bytes(plan) <= Target(sm).shared_bytes
            assert plan.steps * plan.tiling.step_tiles * plan.tiling.split >= problem.contracted


@pytest.fixture
def untested_device(monkeypatch):
    """The interpreter stands in for a kind of GPU that nobody has tested."""
    monkeypatch.setattr(gpu.device, "local_gpu", lambda: jax.devices()[0])
    monkeypatch.setattr(gpu.device, "current_target", lambda: Target(cores=1, interpret=True))
    monkeypatch.setattr(proof, "_verdicts", {})
    x, weight = operands(rows=2, inputs=256, outputs=64)
    return x, (weight,), FORWARD


def test_a_kernel_that_agrees_is_checked_once_and_used(untested_device, monkeypatch):
    jax.make_jaxpr(lambda: jnp.zeros(len(gpu.choose(*untested_device).reason)))()  # mid-trace
    monkeypatch.setattr(gpu, "run", None)
    assert gpu.choose(*untested_device).implementation == "gpu"


def refuse(*_):
    raise RuntimeError("no such instruction")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda y: y.at[1, 32:].set(0), "disagreed"),
        (lambda y: y.at[0, 0].set(jnp.nan), "disagreed"),
        (refuse, "no such instruction"),
    ],
)
def test_a_kernel_that_fails_its_check_never_runs(untested_device, monkeypatch, spoil, reason):
    def spoilt(x, weights, product, plan):
        return spoil(j4.matmul(x, weights[0], implementation="xla"))

    monkeypatch.setattr(gpu, "run", spoilt)
    choice = gpu.choose(*untested_device)
    assert (choice.implementation, choice.fallback) == ("xla", True)
    assert reason in choice.reason
    with pytest.raises(ValueError, match=reason):
        gpu.multiply(*untested_device)


def test_a_proven_device_is_not_checked(monkeypatch):
    monkeypatch.setattr(proof, "PROVEN_DEVICES", {("Proven", jax.__version__), ("Older", "0.1")})
    assert proof.objection(types.SimpleNamespace(device_kind="Proven"), "any", refuse) is None
    assert "untested" in proof.objection(types.SimpleNamespace(device_kind="Older"), "any", refuse)
