import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxint4 as j4
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.generation.prefill import prefill

TOKENS = np.random.default_rng(1).integers(3, 259, (2, 24))


def numpy_llama(tensors, tokens):
    """The tiny model, one head at a time, with rotations as complex products."""
    w = {name.removeprefix("model."): value.astype(float) for name, value in tensors.items()}
    turns = np.exp(1j * np.outer(range(len(tokens)), 1e4 ** -(np.arange(8) / 8)))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    x = w["embed_tokens.weight"][tokens]
    for at in ("layers.0.", "layers.1."):
        h, mixed = norm(x, at + "input_layernorm"), []
        q, k, v = (linear(h, f"{at}self_attn.{n}_proj").reshape(len(x), -1, 16) for n in "qkv")
        for head in range(4):
            a, b = ((y[:, :8] + 1j * y[:, 8:]) * turns for y in (q[:, head], k[:, head // 2]))
            odds = np.tril(np.exp((a @ b.conj().T).real / 4))
            mixed.append(odds / odds.sum(-1, keepdims=True) @ v[:, head // 2])
        x = x + linear(np.hstack(mixed), at + "self_attn.o_proj")
        h = norm(x, at + "post_attention_layernorm")
        gate, up = linear(h, at + "mlp.gate_proj"), linear(h, at + "mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, at + "mlp.down_proj")
    return norm(x, "norm") @ w["embed_tokens.weight"].T


def test_matches_numpy_with_biases(make_checkpoint):
    def add_biases(tensors):
        for name in [name for name in tensors if "proj" in name]:
            tensors[name.replace("weight", "bias")] = tensors[name][:, 0].copy()

    folder = make_checkpoint(add_biases, attention_bias=True, mlp_bias=True)
    expected = [numpy_llama(load_file(folder / "model.safetensors"), row) for row in TOKENS]
    np.testing.assert_allclose(j4.load(folder)(TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        *("llama-tied", "llama3-rope-sharded", "mistral-window", "qwen2", "qwen3", "qwen3-yarn"),
        *("gemma3", "gemma3-nested", "smollm3", "phi3", "olmo3", "lfm2", "qwen3_5"),
        *("gemma4", "gemma4-text", "gemma4-moe", "qwen3-moe", "qwen3_5-moe", "granitemoe"),
        *("gpt-oss", "glm4-moe", "deepseek-v3"),
    ],
)
@pytest.mark.filterwarnings("ignore:Only the text model", "ignore:.*takes sinks")
def test_matches_transformers(samples, name):
    model = j4.load(samples / f"float-{name}")
    expected = load_file(samples / f"float-{name}" / "expected.safetensors")
    ids, logits = expected["input_ids"], expected["logits"]
    np.testing.assert_allclose(model(ids), logits, atol=1e-3)
    if "short_logits" in expected:  # LongRoPE's other factors
        np.testing.assert_allclose(model(ids[:, :12]), expected["short_logits"], atol=1e-3)
    model = model.at_length(ids.shape[1])
    cached, _ = prefill(model, [ids[0], ids[1, :11]], model.empty_cache(2, 128))
    np.testing.assert_allclose(model.logits(cached), logits[[0, 1], [-1, 10]], atol=1e-3)


def test_quantize_takes_the_linear_layers_only(int4_model):
    packed = [
        x.names[0] for x in named_leaves(int4_model) if isinstance(x.value, j4.QuantizedArray)
    ]
    assert len(packed) == 14 and "layers/1/q_proj/kernel" in packed
    assert int4_model.head.dtype == jnp.float16


def test_quantized_model_computes_with_its_dequantized_weights(make_checkpoint):
    model = j4.load(make_checkpoint(dtype=np.float32), format=j4.NF4)
    model = model.with_quantized_tables(j4.Format("int8", symmetric=True))
    assert model.head.format.grid == "int8"
    np.testing.assert_allclose(model(TOKENS), j4.dequantize(model)(TOKENS), atol=1e-4)


def test_packed_sequences_do_not_see_each_other(float_model):
    positions, segments = np.r_[0:10, 0:14][None], np.r_[[0] * 10, [1] * 14][None]
    packed = float_model(TOKENS[:1], positions, segments)
    np.testing.assert_allclose(packed[:, 10:], float_model(TOKENS[:1, 10:]), atol=1e-4)


def test_remat_gives_the_same_gradient(int4_model):
    def gradient(remat):
        def loss(table):
            model = jax.tree.map(lambda a: table if a is int4_model.head else a, int4_model)
            return model.hidden(TOKENS, remat=remat)[..., 0].sum()

        return jax.jit(jax.grad(loss))(int4_model.head.astype(jnp.float32))

    plain = gradient(False)
    assert np.abs(plain).max() > 0.1
    np.testing.assert_allclose(gradient(True), plain, atol=1e-4)


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        ([[1, 259]], ValueError, "Token 259 is outside"),
        ([[-1]], ValueError, "Token -1 is outside"),
        ([1, 2], ValueError, r"\[batch, time\]"),
        ([[1.0]], TypeError, "integers"),
        ([[1] * 401], ValueError, "401 tokens.*holds 400"),
    ],
)
def test_bad_tokens_are_refused(float_model, tokens, error, message):
    with pytest.raises(error, match=message):
        float_model(tokens)


def test_a_traced_token_outside_the_vocabulary_gives_nan(float_model):
    rows = jax.jit(float_model.embed)(jnp.array([[1, 259, -1]]))
    assert np.isnan(rows).all(-1).tolist() == [[False, True, True]]
