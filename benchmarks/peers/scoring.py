"""What `jaxint4 evaluate --reference` measures, in transformers, with bitsandbytes NF4.

scoring.py MODEL FILE DTYPE        # prints the figures and the seconds of scoring, as JSON
"""

import json
import sys
import time
from pathlib import Path

import torch
from model import quantize
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.inference_mode()
def main(name: str, path: str, dtype: str) -> None:
    models = quantize(name, "", dtype), AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer, start = AutoTokenizer.from_pretrained(name), time.perf_counter()
    tokens = torch.tensor(tokenizer(Path(path).read_text(encoding="utf-8")).input_ids)
    sums, count = torch.zeros(4, dtype=torch.float64), 0
    for window in tokens.split(512):
        logits = (model(window[None], use_cache=False).logits[0, :-1] for model in models)
        ours, theirs = (one.float().log_softmax(-1) for one in logits)
        losses = (-one.gather(1, window[1:, None]).sum() for one in (ours, theirs))
        kl = torch.nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True)
        sums += torch.stack([*losses, kl, (ours.argmax(-1) == theirs.argmax(-1)).sum()])
        count += len(ours)
    found = {"tokens": count, "reference_perplexity": (sums[1] / count).exp().item()}
    print(json.dumps(found | {"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
