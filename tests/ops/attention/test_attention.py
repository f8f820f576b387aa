import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.ops.attention import dispatch
from jaxint4.ops.attention.cache import empty_cache
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.dispatch import attend, attend_cached
from jaxint4.ops.attention.rope import Rope
from jaxint4.ops.choice import Choice
from jaxint4.ops.cpu import processor

CONFIG = Attention(heads=4, kv_heads=2, head_dim=24, scale=0.3, rope=Rope(1e4))


def inputs(time, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    q, k, v = (jnp.asarray(rng.normal(size=(2, time, heads, 24)), dtype) for heads in (4, 2, 2))
    return q, k, v, jnp.asarray(np.tile(np.arange(time), (2, 1)))


def reference(q, k, v, positions, config):
    @jax.jit
    def run(q, k, v):
        q, k, v = (a.astype(jnp.float32) for a in (q, k, v))
        window = (config.window - 1, 0) if config.window else None
        q, k = config.rope(q, positions), config.rope(k, positions)
        return jax.nn.dot_product_attention(
            q, k, v, scale=config.scale, is_causal=True, local_window_size=window
        )

    return np.asarray(run(q, k, v)).reshape(2, -1, 96)


@pytest.mark.parametrize(
    ("path", "window", "dtype", "tolerance"),
    [
        ("host", None, "float32", 2e-5),
        ("host", 40, "bfloat16", 3e-2),
        ("avx2", 130, "float16", 4e-3),
        ("xla", None, "float32", 2e-5),
        ("xla", 9, "bfloat16", 3e-2),
    ],
)
def test_cached_attention_matches_jax(path, window, dtype, tolerance, monkeypatch):
    host = processor.host()
    if path == "xla":
        monkeypatch.setattr(dispatch, "choose", lambda *_: Choice("xla", ""))
    elif path == "avx2":
        narrow = dataclasses.replace(host, features=host.features & {"avx", "avx2", "fma", "f16c"})
        monkeypatch.setattr(processor, "host", lambda: narrow)
    config, whole = dataclasses.replace(CONFIG, window=window), inputs(256, dtype)
    step = jax.jit(lambda *operands: attend_cached(*operands, config))
    cache, results = empty_cache(config, 2, 256, dtype), []
    for start, stop in [(0, 1), (1, 128), (128, 255), (255, 256)]:
        mixed, cache = step(*(np.asarray(a)[:, start:stop] for a in whole), cache)
        results.append(np.asarray(mixed, np.float32))
    np.testing.assert_allclose(np.hstack(results), reference(*whole, config), atol=tolerance)


@pytest.mark.parametrize("time", [1, 3])
def test_positions_outside_the_cache_write_nothing(time):
    q, k, v, positions = inputs(time)
    step = jax.jit(attend_cached, static_argnums=5)
    _, cache = step(q, k, v, positions + 128, empty_cache(CONFIG, 2, 128, q.dtype), CONFIG)
    assert not np.any(cache[:2])


@pytest.mark.parametrize("time", [1, 3])
def test_a_nan_key_reaches_the_result(time):
    q, k, v, positions = inputs(time)
    step, cache = jax.jit(attend_cached, static_argnums=5), empty_cache(CONFIG, 2, 128, q.dtype)
    mixed, _ = step(q, k.at[0, 0].set(jnp.nan), v, positions, cache, CONFIG)
    assert np.isnan(mixed[0]).all() and np.isfinite(mixed[1]).all()


def test_a_long_sequence_runs_in_blocks():
    whole, config = inputs(600), dataclasses.replace(CONFIG, window=550)
    mixed = jax.jit(attend, static_argnums=5)(*whole, jnp.zeros((2, 600), int), config)
    np.testing.assert_allclose(mixed, reference(*whole, config), atol=2e-5)


@pytest.mark.parametrize("path", ["host", "xla"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("int8", 4e-2)])
def test_a_ring_buffer_matches_jax(path, dtype, tolerance, monkeypatch):
    if path == "xla":
        monkeypatch.setattr(dispatch, "choose", lambda *_: Choice("xla", ""))
    config, whole = dataclasses.replace(CONFIG, window=128), inputs(1282)
    step = jax.jit(lambda *operands: attend_cached(*operands, config))
    cache, results = empty_cache(config, 2, 2048, dtype), []
    assert cache.slots == 640
    for start, stop in [(0, 1), (1, 640), (640, 641), (641, 1280), (1280, 1281), (1281, 1282)]:
        mixed, cache = step(*(np.asarray(a)[:, start:stop] for a in whole), cache)
        results.append(mixed)
    np.testing.assert_allclose(np.hstack(results), reference(*whole, config), atol=tolerance)


def test_no_fallback_is_silent(monkeypatch):
    q, k, v, positions = inputs(1, jnp.bfloat16)
    cache = empty_cache(CONFIG, 2, 128, q.dtype)
    monkeypatch.setattr(dispatch, "default_platform", lambda: "gpu")
    with warnings.catch_warnings(), pytest.raises(j4.SlowPathWarning, match="channels, not 24"):
        warnings.simplefilter("error")
        attend_cached(q, k, v, positions, cache, CONFIG)
