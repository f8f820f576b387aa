"""Rounded and adapted products on two devices. `test_mesh` runs this where they are simulated."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jaxint4 as j4
from jaxint4.core.arrays.lora import LoraArray


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), jnp.float32)


def assert_close(*pair):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), *pair)


def main():
    for inputs in (128, 192):  # the second puts one run on both devices
        x, whole = normal(4, inputs), j4.quantize(normal(inputs, 64), j4.Format(group_size=8))
        weight = j4.shard(whole, j4.make_mesh(model=2), by_inputs="*")
        assert weight.split.inputs
        assert_close(*(j4.matmul(x, w, activations="int4") for w in (weight, whole)))

    def total(factors, x):
        return j4.matmul(x, LoraArray(whole, *factors, 2.0, 0.0, jnp.dtype(jnp.bfloat16))).sum()

    factors, gradient = (normal(inputs, 2), normal(2, 64)), jax.grad(total)
    specs = {"mesh": j4.make_mesh(data=2), "in_specs": (P(), P("data")), "out_specs": P()}
    assert_close(jax.jit(jax.shard_map(gradient, **specs))(factors, x), gradient(factors, x))


if __name__ == "__main__":
    main()
