"""A tiny random model of each family. `benchmarks/peers/family_logits.py` scores them too."""

import json

import numpy as np
from safetensors.numpy import save_file

from jaxint4.checkpoints.stacks import split_shapes
from jaxint4.models.decoder import weight_shapes
from jaxint4.models.families import parse_config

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
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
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
    "granitemoe": {"num_local_experts": 4, "intermediate_size": 32, "residual_multiplier": 0.5},
    "ministral": {
        "head_dim": 16,
        "sliding_window": 5,
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_scaling": YARN | {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False},
    },
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 4, "factor": 16.0, "llama_4_scaling_beta": 0.3}
        | {"mscale": 2.0, "mscale_all_dim": 1.0, "rope_theta": 100.0},
    },
    "phi3": {
        "sliding_window": 5,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 8,
        "rope_scaling": {"type": "su", "short_factor": [1, 1, 1, 2], "long_factor": [2, 3, 4, 5]},
    },
    "olmo3": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
    | {"attention_bias": True, "rope_theta": 100.0, "rope_scaling": YARN},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "conv_L_cache": 4}
    | {"block_auto_adjust_ff_dim": False},
    "qwen3_moe": EXPERTS
    | {"num_experts": 4, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 5},
    "qwen3_5_text": DELTA_NET | {"attention_bias": True},
    "qwen3_5_moe_text": DELTA_NET
    | EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "gemma4_text": {
        "head_dim": 16,
        "global_head_dim": 32,
        "layer_types": ["full_attention"] * 2,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 1,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 259,
        "final_logit_softcapping": 4.0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
    | {"head_dim": 16, "sliding_window": 5, "swiglu_limit": 1.5},
    "glm4_moe": EXPERTS
    | {"n_routed_experts": 4, "head_dim": 16, "attention_bias": True, "norm_topk_prob": False},
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": None, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    | {
        "v_head_dim": 16,
        "num_key_value_heads": 4,
        "rope_interleave": False,
        "attention_bias": True,
    },
}
TOKENS = (np.arange(16) * 37 % 259)[None]


def write(family, folder):
    config, rng = SIZES | CONFIGS[family] | {"model_type": family}, np.random.RandomState(0)
    parsed = parse_config(config)
    shapes, names = weight_shapes(parsed), parsed.names
    shapes = split_shapes(shapes) if names.stacks == "split" else shapes
    tensors = {
        names.tensor(path): np.float32(
            rng.normal(len(shape) == 1, 0.2, names.stored_shape(path, shape))
        )
        for path, shape in sorted(shapes.items())
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
