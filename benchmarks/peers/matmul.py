"""Times PyTorch's and bitsandbytes' 4-bit CPU products for `cpu_matmul.py`.

Each line of input is a JSON list [peer, rows, inputs, outputs, dtype, copies, count]. The answer is
the seconds per product over the next `count` of `copies` weights, all in groups of 64.
"""

import copy
import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator

import bitsandbytes
import torch

GROUP = 64
Layer = Callable[[torch.Tensor], torch.Tensor]


def int4pack(inputs: int, outputs: int, dtype: torch.dtype, copies: int) -> list[Layer]:
    codes = torch.randint(0, 16, (outputs, inputs), dtype=torch.int32)
    words = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales = torch.rand(inputs // GROUP, outputs, 2).to(dtype)

    def layer(words: torch.Tensor, scales: torch.Tensor) -> Layer:
        return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, words, GROUP, scales)

    return [layer(words.clone(), scales.clone()) for _ in range(copies)]


def nf4(inputs: int, outputs: int, dtype: torch.dtype, copies: int) -> list[Layer]:
    layer = bitsandbytes.nn.Linear4bit(inputs, outputs, False, dtype, quant_type="nf4")
    layer = layer.to("cpu").eval()
    layer(torch.zeros(1, inputs, dtype=dtype))  # the first call repacks for its fused kernel
    return [copy.deepcopy(layer) for _ in range(copies)]


@functools.cache
def layers(peer: str, inputs: int, outputs: int, dtype: str, copies: int) -> Iterator[Layer]:
    build = {"torch": int4pack, "bitsandbytes": nf4}[peer]
    return itertools.cycle(build(inputs, outputs, getattr(torch, dtype), copies))


def main() -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_grad_enabled(False)
    for line in sys.stdin:
        peer, rows, inputs, outputs, dtype, copies, count = json.loads(line)
        chosen = list(itertools.islice(layers(peer, inputs, outputs, dtype, copies), count))
        x = torch.randn(rows, inputs).to(getattr(torch, dtype))
        start = time.perf_counter()
        for layer in chosen:
            layer(x)
        print((time.perf_counter() - start) / count, flush=True)


if __name__ == "__main__":
    main()
