import numpy as np
import pytest

from jaxint4.models.families import parse_config
from jaxint4.ops.attention.rope import Rope

BASE = {
    "model_type": "llama",
    "vocab_size": 10,
    "hidden_size": 64,
    "intermediate_size": 8,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def attention(**changes):
    return [block[0].attention for block in parse_config(BASE | changes).blocks]


def test_gemma_dialects_agree():
    shared = {"model_type": "gemma3_text", "sliding_window": 8}
    old = attention(
        **shared,
        sliding_window_pattern=3,
        rope_local_base_freq=50,
        rope_scaling={"rope_type": "linear", "factor": 8},
    )
    new = attention(
        **shared,
        layer_types=["sliding_attention"] * 2 + ["full_attention"],
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 50},
            "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 1e6},
        },
    )
    assert old == new
    assert [(a.window, a.rope) for a in old[1:]] == [(8, Rope(50)), (None, Rope(1e6, 8))]


@pytest.mark.parametrize(("used", "windows"), [(False, [None] * 3), (True, [None, 8, 8])])
def test_qwen_slides_only_when_told_to(used, windows):
    settings = {"sliding_window": 8, "use_sliding_window": used, "max_window_layers": 1}
    assert [a.window for a in attention(model_type="qwen2", **settings)] == windows


def test_llama3_stretches_long_wavelengths_and_blends_the_band():
    # Wavelengths 6.3, 62.8 and 628; 128 / 62.8 = 2.037 lies 0.346 of the way from 1 to 4.
    rope = Rope(1000, factor=8, band=(128 / 4, 128 / 1))
    np.testing.assert_allclose(rope.frequencies(6), [1, 0.04275, 0.01 / 8], rtol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "Unknown architecture.*gpt2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Unknown architecture"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor to list 8"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "choose 8 of 4 experts"),
        ({"model_type": "glm4_moe", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"rope_parameters": {"rope_type": "default", "mscale": 2}}, "mscale"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "high_freq_factor"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"hidden_act": "relu"}, "relu"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"num_key_value_heads": 3}, "multiple"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"num_hidden_layers": 10**9}, "limit"),
    ],
)
def test_what_is_not_implemented_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        parse_config(BASE | changes)


@pytest.mark.parametrize("key", ["head_dim", "hidden_size", "rope_theta", "rms_norm_eps"])
def test_a_number_beyond_a_float_is_refused(key):
    with pytest.raises(ValueError, match=f"needs {key} to be a positive"):
        parse_config(BASE | {key: 10**400})
