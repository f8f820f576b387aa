import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4

pytestmark = pytest.mark.filterwarnings("error::jaxint4.SlowPathWarning")


def operands(fmt, sizes, spare=0, shape=(200, 70), transpose=False):
    rng = np.random.default_rng(0)
    stack = jnp.asarray(rng.normal(size=(len(sizes), *shape)), jnp.float32)
    x = jnp.asarray(rng.normal(size=(sum(sizes) + spare, shape[transpose])), jnp.float32)
    return x, j4.quantize(stack, fmt) if fmt else stack, jnp.asarray(sizes)


def reference(x, stack, sizes, transpose=False):
    dense = np.float64(j4.dequantize(stack, jnp.float32))
    *runs, spare = np.split(np.float64(x), np.cumsum(sizes))
    products = [run @ (w.T if transpose else w) for run, w in zip(runs, dense, strict=True)]
    return np.concatenate([*products, np.zeros((len(spare), products[0].shape[1]))])


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    ("fmt", "sizes", "spare", "implementation"),
    [
        (j4.INT4, [0, 1, 0, 1, 0, 0, 1, 0], 0, "cpu"),
        (j4.NF4, [9, 0, 1, 2], 3, "cpu"),
        (j4.INT4, [700, 0, 0, 13, 0], 0, "cpu"),
        (None, [5, 0, 2], 1, "cpu"),
        (None, [150, 0, 40], 0, "cpu"),
        (j4.Format(rotation=8), [9, 0, 1, 2], 3, "xla"),
        (None, [9, 0, 1, 2], 3, "xla"),
    ],
)
def test_each_run_meets_its_matrix(fmt, sizes, spare, implementation, transpose):
    x, stack, sizes = operands(fmt, sizes, spare, transpose=transpose)
    found = j4.ragged_matmul(x, stack, sizes, transpose=transpose, implementation=implementation)
    np.testing.assert_allclose(found, reference(x, stack, sizes, transpose), atol=2e-4)


def test_unused_matrices_are_not_read_and_bad_sizes_stay_in_bounds():
    x, stack, _ = operands(j4.INT4, [2, 2, 2])
    spoilt = dataclasses.replace(stack, scales=stack.scales.at[1].set(jnp.nan))
    found = j4.ragged_matmul(x, spoilt, jnp.array([2, -5, 2**31 - 1]))
    np.testing.assert_allclose(found, reference(x, stack, [2, 0, 4]), atol=2e-4)


def test_sizes_may_be_too_narrow_a_type_to_hold_their_sum():
    x, stack, sizes = operands(j4.INT4, [100, 100, 100])
    found = j4.ragged_matmul(x, stack, sizes.astype(jnp.uint8))
    np.testing.assert_allclose(found, reference(x, stack, sizes), atol=2e-4)


def test_each_matrix_has_its_own_smoothing_and_rounds_its_inputs_as_matmul_does():
    x, stack, sizes = operands(j4.Format(activations="int8"), [3, 4])
    stack = dataclasses.replace(stack, smoothing=jnp.linspace(0.5, 2, 400).reshape(2, 200))
    runs = x[:3], x[3:]
    wanted = [j4.matmul(runs[i], jax.tree.map(lambda a, i=i: a[i], stack)) for i in range(2)]
    np.testing.assert_allclose(j4.ragged_matmul(x, stack, sizes), np.vstack(wanted), atol=1e-3)


def test_gradients_in_x_and_in_adapters_are_those_of_ragged_dot():
    x, stack, sizes = operands(j4.NF4, [9, 0, 30, 2], 1)
    lora = j4.add_lora(stack, 4, compute_dtype=jnp.float32)
    trainable, frozen = j4.partition(dataclasses.replace(lora, b=jnp.ones_like(lora.b) / 9))

    def loss(multiply, x, trainable):
        return jnp.sin(multiply(x, j4.combine(trainable, frozen), sizes) / 9).sum()

    def dense(x, weight, sizes):
        return jax.lax.ragged_dot(x, weight.dequantize(), sizes)

    fused = j4.fuse(j4.ragged_matmul, strict=True)
    wanted, *found = (
        jax.tree.leaves(jax.jit(jax.grad(functools.partial(loss, fn), (0, 1)))(x, trainable))
        for fn in (dense, j4.ragged_matmul, fused)
    )
    for ours, theirs in zip([*found[0], *found[1]], wanted * 2, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3)


def test_vmap_keeps_each_batch_in_its_groups():
    x, stack, sizes = operands(j4.INT4, [1, 2])
    found = jax.vmap(lambda x: j4.ragged_matmul(x, stack, sizes))(jnp.stack([x, -x]))
    np.testing.assert_allclose(found[1], -reference(x, stack, sizes), atol=2e-4)


def test_bad_operands_are_refused():
    x, stack, sizes = operands(j4.INT4, [1, 2])
    with pytest.raises(ValueError, match=r"group_sizes \[groups\]; got"):
        j4.ragged_matmul(x, stack, sizes[:1])
    with pytest.raises(TypeError, match="integers"):
        j4.ragged_matmul(x, stack, sizes / 1)
