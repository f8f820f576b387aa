"""A tiny random model of each family. `benchmarks/peers/family_logits.py` scores them too."""

import json

import numpy as np
from safetensors.numpy import save_file

from jaxint4.models.decoder import weight_shapes
from jaxint4.models.families import parse_config
from jaxint4.models.names import tensor_name

SIZES = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
}
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {"head_dim": 32, "sliding_window": 5, "sliding_window_pattern": 2},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    "granite": {
        "embedding_multiplier": 3,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.22,
        "logits_scaling": 2,
    },
}
TOKENS = (np.arange(16) * 37 % 259)[None]


def write(family, folder):
    config, rng = SIZES | CONFIGS[family] | {"model_type": family}, np.random.RandomState(0)
    tensors = {
        tensor_name(path): np.float32(
            rng.normal(len(shape) == 1, 0.2, shape[:: -1 if path.endswith("kernel") else 1])
        )
        for path, shape in sorted(weight_shapes(parse_config(config)).items())
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
