"""Times QLoRA steps of PEFT with bitsandbytes, on the model of `accelerator/training.py`.

It runs in a PyTorch environment and imports nothing of ours. Its argument is the count of tokens,
and each line of output is a JSON result: with gradient checkpointing, and then without.
"""

import json
import statistics
import sys
import time

import bitsandbytes as bnb
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

STEPS = 10
LLAMA_8B = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=1 << 17,
)


def quantized(layer: torch.nn.Linear) -> torch.nn.Module:
    options = {"compress_statistics": True, "quant_type": "nf4"}
    shape = layer.in_features, layer.out_features
    packed = bnb.nn.Linear4bit(*shape, False, torch.bfloat16, device="meta", **options)
    packed.weight = bnb.nn.Params4bit(layer.weight.data, False, module=packed, **options)
    return packed.to("cuda")


def random_model() -> torch.nn.Module:
    """Skips `prepare_model_for_kbit_training`, whose float32 head and norms are slower."""
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LLAMA_8B, dtype=torch.bfloat16)
    for parent in [*model.model.layers.modules()]:
        for name, layer in [*parent.named_children()]:
            if type(layer) is torch.nn.Linear:
                setattr(parent, name, quantized(layer))
                del layer.weight
    model.is_loaded_in_4bit = True
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def measure(model: torch.nn.Module, tokens: int) -> dict[str, float]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for ids in torch.randint(LLAMA_8B.vocab_size, (STEPS, 1, tokens), device="cuda"):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return {
        "first_step_seconds": round(seconds[0], 1),
        "tokens_per_second": round(tokens / statistics.median(seconds[1:])),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2),
    }


if __name__ == "__main__":
    model = random_model().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    print(json.dumps({"remat": True, **measure(model, int(sys.argv[1]))}), flush=True)
    model.gradient_checkpointing_disable()
    print(json.dumps({"remat": False, **measure(model, int(sys.argv[1]))}), flush=True)
