import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint4 as j4
from jaxint4.generation.generate import generate_tokens
from jaxint4.generation.prefill import Memory
from jaxint4.ops.attention import dispatch
from jaxint4.ops.attention.cache import empty_cache, slots_for
from jaxint4.ops.attention.config import Attention
from jaxint4.ops.attention.dispatch import attend_cached
from jaxint4.ops.attention.rope import Rope
from jaxint4.ops.choice import Choice
from jaxint4.ops.cpu import processor

CONFIG = Attention(heads=6, kv_heads=2, head_dim=48, scale=0.15, rope=Rope(1e6))
TIME = 300
TOKENS = np.random.default_rng(1).integers(3, 259, (1, 24))


def exact(q, k, v, config):
    """In float64, with rotations as complex products."""
    turns = np.exp(1j * np.outer(range(TIME), config.rope.frequencies(48)))[:, None]
    q, k = ((a[..., :24] + 1j * a[..., 24:]) * turns for a in (q, k.repeat(3, 2)))
    scores = np.einsum("bthd,bshd->bhts", q, k.conj(), optimize=True).real * config.scale
    odds = np.triu(np.tril(np.exp(scores)), 1 - (config.window or TIME))
    mixed = odds / odds.sum(-1, keepdims=True) @ v.repeat(3, 2).swapaxes(1, 2)
    return mixed.swapaxes(1, 2).reshape(2, TIME, -1)


@pytest.mark.parametrize(
    ("path", "dtype", "bias", "window", "tolerance"),
    [
        ("host", "int8", 0, None, 0.012),
        ("host", "int8", 100, 70, 0.012),
        ("host", "float16", 0, None, 5e-4),
        ("avx2", "int8", 100, None, 0.012),
        ("xla", "int8", 100, 70, 0.012),
    ],
)
def test_a_narrow_cache_is_close_to_exact(path, dtype, bias, window, tolerance, monkeypatch):
    """Qwen2's keys have a bias of about 100 in their slowest channels."""
    host = processor.host()
    if path == "xla":
        monkeypatch.setattr(dispatch, "choose", lambda *_: Choice("xla", ""))
    elif path == "avx2":
        narrow = dataclasses.replace(host, features=host.features & {"avx", "avx2", "fma", "f16c"})
        monkeypatch.setattr(processor, "host", lambda: narrow)
    config, rng = dataclasses.replace(CONFIG, window=window), np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, TIME, n, 48)).astype(np.float32) for n in (6, 2, 2))
    offsets = (rng.normal(size=(2, 48)) * (np.arange(48) % 24 >= 20) * bias).astype(np.float32)
    k, v[:, 5] = k + offsets, 0
    whole = q, k, v, np.tile(np.arange(TIME, dtype=np.int32), (2, 1))

    step = jax.jit(lambda *operands: attend_cached(*operands, config))
    cache = jax.jit(lambda: empty_cache(config, 2, TIME, dtype, offsets if bias else None))()
    wanted = exact(q, k, v, config)
    for start, stop in [(0, 1), (1, 149), (149, 297), (297, 298), (298, 299), (299, 300)]:
        mixed, cache = step(*(a[:, start:stop] for a in whole), cache)
        error = np.linalg.norm(np.asarray(mixed) - wanted[:, start:stop])
        assert error < tolerance * np.linalg.norm(wanted[:, start:stop])

    broken, _ = step(q[:, :1], k[:, :1] * np.nan, v[:, :1], whole[3][:, :1], cache)
    assert np.isnan(broken).all()


def test_bfloat16_activations_read_an_8_bit_cache():
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, TIME, n, 48)).astype(jnp.bfloat16) for n in (6, 2, 2))
    at, cache = np.tile(np.arange(TIME), (2, 1)), empty_cache(CONFIG, 2, TIME, "int8")
    mixed, _ = jax.jit(attend_cached, static_argnums=5)(q, k, v, at, cache, CONFIG)
    wanted = exact(*map(np.float64, (q, k, v)), CONFIG)
    assert np.linalg.norm(np.float64(mixed) - wanted) < 0.012 * np.linalg.norm(wanted)


def test_an_outlier_in_the_keys_norm_costs_little(make_checkpoint):
    def add_norms(tensors):
        for layer in range(2):
            for name, outlier in {"q": 1 / 64, "k": 64}.items():
                gain = np.where(np.arange(16) % 8 == 3, outlier, 1).astype(np.float16)
                tensors[f"model.layers.{layer}.self_attn.{name}_norm.weight"] = gain

    model = j4.load(make_checkpoint(add_norms, model_type="qwen3", head_dim=16))
    wanted = np.asarray(model(TOKENS))
    error = np.linalg.norm(model(TOKENS, cache="int8") - wanted) / np.linalg.norm(wanted)
    assert 1e-4 < error < 0.03


def test_generation_reads_the_cache_that_a_call_measures(int4_model, tokenizer):
    memory, prompt = Memory(), TOKENS[0, :12].tolist()
    options = {"stop_tokens": (), "cache": "int8", "memory": memory}
    new = [t for _, t in generate_tokens(int4_model, tokenizer, [prompt], 12, 0.0, **options)]
    assert np.argmax(int4_model([prompt + new], cache="int8")[0, 11:-1], -1).tolist() == new
    assert memory.cache[0][0].keys.dtype == memory.cache[0][0].values.dtype == jnp.int8
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(memory.cache))
    # Layers, keys and values, heads, slots; a byte for each channel and two for the scale.
    assert held == int4_model.cache_bytes(1, 512, "int8") == 2 * 2 * 2 * 512 * (16 + 2)


def test_a_cache_is_little_larger_than_asked():
    for batch, floor in {1: 512, 2: 256, 32: 128}.items():
        assert all(n <= slots_for(n, batch) < max(n + floor, 1.5 * n) for n in range(1, 9000))
    assert len({slots_for(n) for n in range(1, 8193)}) == 8
    assert slots_for(5000, context=4100) == 4224


def test_an_unknown_cache_is_refused_at_once(int4_model, tokenizer):
    with pytest.raises(ValueError, match=r"cache must be one of .*int8; got 'int4'"):
        j4.stream(int4_model, tokenizer, "Hi", cache="int4")
    with pytest.raises(ValueError, match="no positions or segments"):
        int4_model(TOKENS, segments=TOKENS, cache="int8")
