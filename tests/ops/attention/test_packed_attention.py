import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint4.ops.attention import dispatch as attention
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.dispatch import attend
from jaxint4.ops.attention.rope import Rope

CONFIG = Attention(heads=4, kv_heads=2, head_dim=64, scale=0.2, rope=Rope(1e4))


def reference(q, k, v, positions, segments, config):
    window = config.window and (config.window - 1, 0)
    mixed = jax.nn.dot_product_attention(
        config.rope(q, positions),
        config.rope(k, positions),
        v,
        mask=(segments[:, :, None] == segments[:, None])[:, None],
        scale=config.scale,
        is_causal=True,
        local_window_size=window,
    )
    return mixed.reshape(*q.shape[:2], -1)


@pytest.mark.parametrize("changes", [{}, {"window": 40, "head_dim": 24, "kv_heads": 1}])
def test_values_and_gradients(changes):
    config, rng = dataclasses.replace(CONFIG, **changes), np.random.default_rng(0)
    q, k, v, pull = (
        rng.normal(size=(2, 150, heads, config.head_dim)).astype(np.float32)
        for heads in (4, config.kv_heads, config.kv_heads, 4)
    )
    segments = np.stack([np.repeat([5, 1, 9, 0], [1, 70, 60, 19]), rng.integers(3, size=150)])
    positions = jnp.broadcast_to(jnp.arange(150), (2, 150))

    def results(fn):
        mixed, back = jax.vjp(lambda *a: fn(*a, positions, segments, config), q, k, v)
        return mixed, *back(pull.reshape(mixed.shape))

    found, wanted = (jax.jit(results, static_argnums=0)(fn) for fn in (attend, reference))
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-5)


def test_forward_mode_second_derivatives_and_vmap():
    config, rng = (
        dataclasses.replace(CONFIG, head_dim=24, window=40, kv_heads=1),
        np.random.default_rng(0),
    )
    x, direction = rng.normal(size=(2, 1, 40, 4, 24)).astype(np.float32)
    positions, segments = np.arange(40)[None], np.repeat([0, 1], 20)[None]

    def results(fn):
        def loss(x):
            return jnp.sin(fn(x, x[:, :, :1], x[:, :, 1:2], positions, segments, config)).sum()

        slope = jax.jvp(loss, (x,), (direction,))[1]
        curvature = jax.jvp(jax.grad(loss), (x,), (direction,))[1]
        return slope, curvature, jax.grad(lambda xs: jax.vmap(loss)(xs).sum())(jnp.stack([x, -x]))

    found, wanted = (jax.jit(results, static_argnums=0)(fn) for fn in (attend, reference))
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.parametrize("time", [512, 8192])
def test_a_gpu_keeps_no_scores_for_the_backward_pass(time, monkeypatch):
    monkeypatch.setattr(attention, "default_platform", lambda: "gpu")
    q, k = (jax.ShapeDtypeStruct((1, time, heads, 64), jnp.bfloat16) for heads in (4, 2))
    positions = jnp.arange(time)[None]

    def pullback(*operands):
        return jax.vjp(lambda *a: attend(*a, positions, positions // 99, CONFIG), *operands)[1]

    assert sum(a.size for a in jax.tree.leaves(jax.eval_shape(pullback, q, k, k))) < 4 * q.size
    step = jax.jit(lambda q, k, v: pullback(q, k, v)(q.reshape(1, time, -1)))
    text = step.trace(q, k, k).lower(lowering_platforms=("cuda",)).as_text()
    assert f"512x{time}xf32" in text and "8192x8192" not in text
