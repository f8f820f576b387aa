"""What can be checked of a TPU's compiler and memory without one."""

import functools
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import jaxint4 as j4
from benchmarks.tpu import abstract, layout_passes, llama70b, operations
from jaxint4.ops import proof
from jaxint4.ops.matmul import tpu
from jaxint4.ops.matmul.product import Product
from pallas_kernels.tpu.plan import plan_for
from tests.tpu.cases import CASES, SYMMETRIC, grouped_product

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="pretends to be on a TPU"),
    pytest.mark.filterwarnings("error::jaxint4.SlowPathWarning"),
]
FORWARD = Product(False, np.dtype(jnp.bfloat16))
LLAMA_8B = [(4096, 4096), (4096, 1024), (4096, 14336), (14336, 4096), (4096, 128256)]
LLAMA_70B = [(8192, 8192), (8192, 1024), (8192, 28672), (28672, 8192), (8192, 128256)]


def operands(fmt=j4.INT4, rows=4, shape=(256, 128), dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct((rows, shape[0]), dtype), abstract.weight(*shape, fmt)


def launches(fn, *args):
    return abstract.lower(fn, abstract.mesh_of("v6e"), *args).count("@tpu_custom_call")


@functools.cache
def lowered(case):
    x, weight = jax.eval_shape(lambda: case.operands())
    plan = case.plan(x, weight)
    run = functools.partial(tpu.run, product=case.product, plan=plan)
    return abstract.lower(run, abstract.mesh_of(case.chip), x, weight), plan.chip.generation


@pytest.fixture
def old_python():
    if not (python := os.environ.get("JAXINT4_LAYOUT_PYTHON")):
        pytest.skip("needs Mosaic's layout passes: set JAXINT4_LAYOUT_PYTHON to one with jax 0.8.1")
    return python


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_case_lowers(case):
    assert lowered(case)[0].count("@tpu_custom_call") == 1


@pytest.mark.parametrize("transposed", [False, True])
def test_a_grouped_product_is_one_launch(transposed):
    run, operands, _ = grouped_product(transposed)
    assert launches(run, *jax.eval_shape(lambda: operands)) == 1


def test_the_layout_passes_accept_each_case(old_python):
    counts = layout_passes.count(old_python, list(map(lowered, CASES)))
    assert [found["refused"] for found in counts if "refused" in found] == []


def test_decoding_stays_within_its_budget_of_operations(old_python):
    plans, kernels = zip(
        *(operations.lowered(SYMMETRIC, c, 16) for c in ("v5e", "v6e")), strict=True
    )
    v5e, v6e = map(operations.per_weights, plans, layout_passes.count(old_python, list(kernels)))
    assert v5e <= 31 and v6e <= 18


@pytest.mark.parametrize("chip", abstract.KINDS)
def test_llama_layers_fit_in_vector_memory(chip):
    capacity = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(chip), 1).vmem_capacity_bytes
    formats = j4.NF4, j4.Format(group_size=32), j4.Format("int8", None)
    for shape, fmt, rows in itertools.product(LLAMA_8B + LLAMA_70B, formats, (1, 48, 8192)):
        for transposed, dtype in ((False, "bfloat16"), (True, "bfloat16"), (True, "float32")):
            x, weight = operands(fmt, rows, shape, dtype)
            with jax.default_matmul_precision("highest"):
                problem = tpu.describe(x, weight, Product(transposed, np.dtype(dtype)))
            plan = plan_for(problem, tpu.chip_of(chip))
            assert plan.vmem_bytes <= plan.chip.budget < plan.chip.limit < capacity
            assert plan.rows >= min(rows, 128)  # or weights would be decoded too often


@pytest.mark.parametrize("transposed", [False, True])
def test_the_budget_counts_every_buffer_of_the_kernel(transposed):
    x, weight = operands(j4.Format(group_size=32, double_quant="int8"), 2048, (8192, 8192))
    product = Product(transposed, np.dtype("float32"))
    plan = plan_for(tpu.describe(x, weight, product), tpu.chip_of("v4"))
    program = jax.make_jaxpr(functools.partial(tpu.run, product=product, plan=plan))(x, weight)
    (call,) = (step for step in program.eqns if step.primitive.name == "pallas_call")
    sizes = [ref.aval.size * ref.aval.dtype.itemsize for ref in call.params["jaxpr"].invars]
    blocks = len(call.invars) + 1  # which the pipeline holds twice; the rest is scratch
    assert plan.vmem_bytes / 3 < 2 * sum(sizes[:blocks]) + sum(sizes[blocks:]) < plan.vmem_bytes


@pytest.mark.parametrize(("chip", "sizes"), [("v5e", (4, 4)), ("v6e", (16, 1))])
def test_a_training_step_of_llama_70b_lowers_for_16_chips(chip, sizes):
    mesh = abstract.mesh_of(chip, *sizes)
    text = llama70b.lower_step(llama70b.described_model(1, mesh), mesh)
    assert "@tpu_custom_call" in text
    assert llama70b.gathered(text) == {"3-D ui32", "3-D ui8", "2-D i32"}  # the last is meta-scales


def test_llama_70b_takes_a_sixteenth_on_each_chip():
    model = llama70b.described_model(80, abstract.mesh_of("v5e", 4, 4))
    assert 2.4e9 < llama70b.bytes_per_chip(model) < 2.8e9  # 39.5 GB in all, and adapters


def test_matmul_takes_the_kernel_forward_and_back_from_any_layout():
    weight = jax.eval_shape(lambda: j4.quantize(jnp.zeros((200, 37)), j4.NF4))
    x = jax.ShapeDtypeStruct((3, 200), jnp.float16)
    with jax.enable_x64():
        assert launches(jax.grad(lambda x, w: jnp.square(j4.matmul(x, w)).sum()), x, weight) == 2


def test_a_group_size_without_a_kernel_warns_or_raises():
    x, weight = operands(j4.Format(group_size=48))
    with pytest.warns(j4.SlowPathWarning, match="not 48"):
        assert launches(j4.matmul, x, weight) == 0
    with pytest.raises(ValueError, match="not 48"):
        launches(functools.partial(j4.matmul, implementation="tpu"), x, weight)


def test_the_choice_follows_the_chip_and_the_precision():
    x, weight = operands(dtype=jnp.float32)
    with jax.sharding.use_abstract_mesh(abstract.mesh_of("v4")):
        assert tpu.choose(x, (weight,), FORWARD).reason.startswith("v4")
    assert "in bfloat16" in tpu.choose(x, (weight,), FORWARD).reason
    with jax.default_matmul_precision("highest"):
        assert "in float32" in tpu.choose(x, (weight,), FORWARD).reason


@pytest.mark.parametrize(("error", "chosen"), [(1.0, "tpu"), (1.1, "xla")])
def test_first_use_on_an_untested_chip_is_checked(monkeypatch, error, chosen):
    run = functools.partial(tpu.run, interpret=True)
    monkeypatch.setattr(tpu, "run", lambda *args, **options: error * run(*args, **options))
    monkeypatch.setattr(tpu, "local_tpu", lambda: jax.devices()[0])
    monkeypatch.setattr(proof, "_verdicts", {})
    x, weight = operands()
    choice = tpu.choose(x, (weight,), FORWARD)
    assert (choice.implementation, choice.fallback) == (chosen, chosen == "xla")
