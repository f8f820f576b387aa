"""transformers with bitsandbytes NF4, for `cpu_model.py`. Runs in the peers' environment.

model.py quantize FLOAT_FOLDER OUT
model.py answer FOLDER PROMPT       # prints the first token
model.py serve FOLDER DTYPE         # times each request on stdin: [batch, prompt, new tokens]
"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def quantize(folder: str, out: str, dtype: str = "bfloat16") -> torch.nn.Module:
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=config)
    if out:
        model.save_pretrained(out)
        AutoTokenizer.from_pretrained(folder).save_pretrained(out)
    return model


def answer(folder: str, prompt: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=1)
    print(tokenizer.decode(tokens[0, -1:]), flush=True)


class Clock(list):
    """A streamer that notes when the prompt and each new token arrive."""

    def put(self, _: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def serve(folder: str, dtype: str) -> None:
    model = quantize(folder, "", dtype)
    for line in sys.stdin:
        (batch, length, new), clock = json.loads(line), Clock()
        prompt = torch.arange(100, 100 + length).repeat(batch, 1)
        model.generate(prompt, min_new_tokens=new, max_new_tokens=new, streamer=clock)
        print(json.dumps(clock), flush=True)


if __name__ == "__main__":
    {"quantize": quantize, "answer": answer, "serve": serve}[sys.argv[1]](*sys.argv[2:])
