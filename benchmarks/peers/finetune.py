"""PEFT, for `finetune.py`. Runs in the peers' environment.

    finetune.py FOLDER nf4|dense padded|packed plain|remat [START]

START is a safetensors file with each layer's first factor [in, rank], by jaxint4's path.
Each line on stdin is [learning rate, [[tokens, first target], ...]]; a rate of null only scores.
Each answer is [CPU seconds, summed loss, peak resident bytes].
"""

import json
import resource
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

IGNORED = -100


def load(folder: str, base: str, remat: bool) -> torch.nn.Module:
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype="bfloat16",
    )
    options = {"quantization_config": config} if base == "nf4" else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16", **options)
    if remat:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    stacks = {name.rpartition(".")[2] for name, p in model.named_parameters() if p.ndim == 3}
    targets = {"target_modules": "all-linear"}
    if stacks:  # of experts, which bitsandbytes leaves in 16 bits
        layers = ["q_proj", "k_proj", "v_proj", "o_proj"]
        targets = {"target_modules": layers, "target_parameters": sorted(stacks)}
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, **targets))


def start_from(model: torch.nn.Module, path: str) -> None:
    factors = load_file(path)
    for name, factor in model.named_parameters():
        if "lora_A" in name:
            index, _, layer = name.partition("layers.")[2].split(".")[:3]
            factor.data.copy_(factors[f"layers/{index}/{layer}/kernel"].T)


def collate(examples: list, packed: bool) -> dict[str, torch.Tensor]:
    ids = [torch.tensor(tokens) for tokens, _ in examples]
    labels = [torch.tensor([IGNORED] * first + tokens[first:]) for tokens, first in examples]
    if packed:
        positions = [torch.arange(len(row)) for row in ids]
        fields = {"input_ids": ids, "labels": labels, "position_ids": positions}
        return {name: torch.cat(rows)[None] for name, rows in fields.items()}
    return {
        "input_ids": pad_sequence(ids, True),
        "labels": pad_sequence(labels, True, IGNORED),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True),
    }


def serve(folder: str, base: str, batching: str, memory: str, first: str | None = None) -> None:
    model = load(folder, base, memory == "remat").train()
    if first:
        start_from(model, first)
    factors = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(factors, weight_decay=0.0, fused=True)
    for line in sys.stdin:
        (rate, examples), start = json.loads(line), time.process_time()
        with torch.set_grad_enabled(rate is not None), torch.autocast("cpu", torch.bfloat16):
            loss = model(**collate(examples, batching == "packed"), use_cache=False).loss
        if rate is not None:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(factors, 1.0)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        total = loss.item() * sum(len(tokens) - first for tokens, first in examples)
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps([time.process_time() - start, total, peak]), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
