"""Random chains of moves on a weight, then a product, beside the same on its dense values."""

import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxint4 as j4

FORMATS = [j4.INT4, j4.NF4, j4.Format(group_size=16, rotation=8)]


def random_move(draw, shape):
    """Returns Python source, so that a failure shows the chain. `i` is a traced 1."""
    axis = draw.randrange(len(shape))
    size, before = shape[axis], ":, " * axis
    start = draw.randrange(size)
    factor = draw.choice([n for n in range(1, size + 1) if size % n == 0])
    ids = np.reshape(draw.choices(range(-size, size), k=6), draw.choice([6, (2, 3)])).tolist()
    return draw.choice(
        [
            f"w.transpose({draw.sample(range(len(shape)), len(shape))})",
            f"w.reshape({(*shape[:axis], factor, -1, *shape[axis + 1 :])})",
            f"w.reshape({(*shape[:axis], -1, *shape[axis + 2 :])})",
            f"w[{before}{start}::{draw.choice([1, 1, 2, -1])}]",
            f"w[{before}{draw.choice([start, 'i'])}]",
            f"w[{before}None]",
            f"w[{before}jnp.array({ids})]",
            f"jnp.take(w, i + jnp.array({ids}), {axis}, mode='fill', fill_value=0.5)",
            f"jnp.split(w, [{draw.choice([0, start])}], {axis})[1]",
            f"jnp.unstack(w, axis={axis})[{start}]",
            f"jnp.broadcast_to(w, {(2, *shape)})",
            f"lax.dynamic_slice_in_dim(w, i, {size - start}, {axis})",
        ]
    )


def as_function(source):
    return eval(f"lambda w, x, i: {source}", {"jax": jax, "jnp": jnp, "lax": lax})


def random_case(seed):
    draw, normal = random.Random(seed), np.random.default_rng(seed).standard_normal
    shape = draw.choices([1, 2, 3, 4, 6, 12], k=draw.randint(2, 4))
    axes = draw.sample(range(len(shape)), draw.randint(1, min(2, len(shape) - 1)))
    weight = j4.quantize(normal(shape, np.float32), draw.choice(FORMATS), axes=axes)
    if draw.random() < 0.5:
        weight = j4.add_lora(weight, rank=2, compute_dtype="float32")
        trainable, frozen = j4.partition(weight)
        weight = j4.combine(jax.tree.map(lambda a: normal(a.shape, np.float32), trainable), frozen)

    # Each axis holds 1 if it is an input, so that most products are of the kind that is fused.
    marks = np.indices(shape)[axes].sum(0).astype(np.float32)
    moves = []
    for _ in range(draw.randint(0, 4)):
        if 1 < marks.ndim < 6:
            moves.append(random_move(draw, marks.shape))
            marks = np.asarray(as_function(moves[-1])(jnp.asarray(marks), None, 1))
    own = "abcdefg"[: marks.ndim]
    summed = [a for n, a in enumerate(own) if np.ptp(marks, n).all() != (draw.random() < 0.1)]
    batch = [a for a in own if a not in summed and draw.random() < 0.15]
    of_x, kept = [*summed, *batch, "z"], [a for a in own + "z" if a not in summed]
    of_x, kept = ("".join(draw.sample(labels, len(labels))) for labels in (of_x, kept))
    product = draw.choice(
        [f"jnp.einsum('{of_x},{own}->{kept}', x, w)", f"jnp.einsum('{own},{of_x}->{kept}', w, x)"]
    )
    if own[0] in kept and own[0] not in batch and draw.random() < 0.3:
        product = f"lax.map(lambda w: {product.replace('a', '')}, w)"
    sizes = dict(zip(own, marks.shape, strict=True), z=3)
    return weight, normal([sizes[a] for a in of_x], np.float32), [*moves, product]


def check(seed):
    weight, x, steps = random_case(seed)
    is_adapted = isinstance(weight, j4.LoraArray)
    trainable, frozen = j4.partition(weight) if is_adapted else (None, weight)

    def chain(w, x, i):
        for step in steps:
            w = as_function(step)(w, x, i)
        return w

    def with_gradients(run):
        def forward(trainable, x, i):
            return run(j4.combine(trainable, frozen) if is_adapted else frozen, x, i)

        def both(*args):
            y, pull = jax.vjp(forward, *args)
            return y, pull(jnp.cos(jnp.arange(y.size)).reshape(y.shape))[:2]

        return jax.tree.leaves(jax.jit(both)(trainable, x, np.int32(1)))

    with warnings.catch_warnings(action="ignore", category=j4.SlowPathWarning):
        found = with_gradients(j4.fuse(chain))
    wanted = with_gradients(lambda w, x, i: chain(w.dequantize(), x, i))
    for ours, theirs in zip(found, wanted, strict=True):
        limit = 1e-4 * (1 + np.abs(theirs).max())
        np.testing.assert_allclose(ours, theirs, atol=limit, err_msg=f"{weight}: {steps}")
    return weight, x, chain


@pytest.mark.parametrize("seed", range(4))
def test_a_random_chain_gives_the_dense_values_and_gradients(seed):
    check(seed)
