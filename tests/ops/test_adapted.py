"""Derivatives of adapted products, against those of the same arithmetic in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.core.arrays.lora import LoraArray
from jaxint4.ops.matmul.narrow import narrow_dot


def operands(stack):
    rng = np.random.default_rng(0)
    shapes = (3, 8), (8, 5), (8, 2), (2, 5)
    x, dense, a, b = (jnp.asarray(rng.normal(size=stack + s) / 2, jnp.float32) for s in shapes)
    return j4.quantize(dense), (x, a, b)


def losses(base, compute):
    def adapted(xab):
        x, a, b = xab
        return jnp.tanh(j4.matmul(x, LoraArray(base, a, b, 2.0, 0.0, jnp.dtype(compute)))).sum()

    def plain(xab):
        x, a, b = xab
        return jnp.tanh(x @ (j4.dequantize(base) + 2 * a @ b)).sum()

    return adapted, plain


TRANSFORMS = {
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "reverse twice": lambda f: jax.jacrev(jax.grad(f)),
    "reverse over forward": lambda f: jax.grad(lambda v: jax.jvp(f, (v,), (v,))[1]),
}


@pytest.mark.parametrize(
    ("name", "stack", "compute"),
    [*((name, (), "float32") for name in TRANSFORMS), ("hessian", (2,), "bfloat16")],
)
def test_every_order_and_direction(name, stack, compute):
    base, xab = operands(stack)
    ours, expected = (
        np.concatenate([np.ravel(a) for a in jax.tree.leaves(jax.jit(TRANSFORMS[name](f))(xab))])
        for f in losses(base, compute)
    )
    tolerance = 1e-5 if compute == "float32" else 0.02
    assert np.linalg.norm(ours - expected) < tolerance * np.linalg.norm(expected)


def test_a_factors_gradient_is_not_rounded_to_16_bits():
    x, factor = jnp.ones((257, 4), jnp.bfloat16), jnp.ones((4, 2))
    total = lambda factor: narrow_dot(x, factor, x.dtype, jnp.float32).sum()  # noqa: E731
    assert (jax.grad(total)(factor) == 257).all()


def test_a_gradient_for_each_example():
    base, (x, a, b) = operands(())
    ours, expected = (
        jax.jit(jax.vmap(jax.grad(f), ((0, None, None),)))((x, a, b))
        for f in losses(base, "float32")
    )
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), ours, expected)


def test_a_tiny_bfloat16_gradient_runs():
    """jax 0.11.2 once folded the last transpose into a product that it then could not run."""
    base, xab = j4.quantize(jnp.eye(64)), tuple(map(jnp.ones, [(6, 64), (64, 2), (2, 64)]))
    xab = jax.tree.map(lambda a: a / 8, xab)
    ours, expected = (jax.jit(jax.grad(f))(xab) for f in losses(base, "bfloat16"))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 0.02), ours, expected)
