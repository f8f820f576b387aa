"""Times other libraries' GPU products, by the method of `accelerator/timing.py`.

It runs in a PyTorch environment and imports nothing of ours. Its argument is a JSON list of cases,
and each line of output is a case with one peer's time, or its reason for having none.
"""

import concurrent.futures
import functools
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable

import torch

Layer = Callable[[torch.Tensor], torch.Tensor]
COLD_BYTES = 256 << 20


def cublas(weight: torch.Tensor, case: dict) -> Layer:
    weight = weight.clone() if case["transposed"] else weight.clone().T
    return lambda x: x @ weight


def int4pack(weight: torch.Tensor, case: dict) -> Layer:
    n, k = weight.shape
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.rand(k // case["group"], n, 2, device="cuda").to(weight.dtype)
    return lambda x: torch._weight_int4pack_mm(x, packed, case["group"], scales)


def humming(weight: torch.Tensor, case: dict) -> Layer:
    from humming.layer import HummingLayer

    config = {"dtype": "uint4", "group_size": case["group"], "has_zero_point": case["zeros"]}
    n, k = weight.shape
    with torch.device("cuda"):
        layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=weight.dtype)
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def bitsandbytes(weight: torch.Tensor, case: dict) -> Layer:
    import bitsandbytes as bnb

    packed, state = bnb.functional.quantize_4bit(
        weight, blocksize=case["group"], quant_type="nf4", compress_statistics=True
    )
    if case["transposed"]:  # what its backward pass does
        return lambda x: x @ bnb.functional.dequantize_4bit(packed, state)
    return lambda x: bnb.matmul_4bit(x, packed, state)


def peers_for(case: dict) -> list[Callable[[torch.Tensor, dict], Layer]]:
    if case["grid"] == "nf4":
        return [cublas, bitsandbytes]
    # int4pack reads the weights again for every 16 rows, so it is no rival on a long prompt.
    return [] if case["transposed"] else [humming, *[int4pack] * (case["rows"] <= 128)]


@functools.lru_cache(maxsize=3)
def copies(peer: Callable[[torch.Tensor, dict], Layer], settings: str) -> list[Layer]:
    case = json.loads(settings)
    weight = 0.02 * torch.randn(case["n"], case["k"], dtype=torch.bfloat16, device="cuda")
    size = weight.nbytes // (1 if peer is cublas else 4)
    return [peer(weight, case) for _ in range(max(2, -(-COLD_BYTES // size)))]


def microseconds(layers: list[Layer], case: dict) -> float:
    width = case["n" if case["transposed"] else "k"]
    x = torch.randn(case["rows"], width, dtype=torch.bfloat16, device="cuda")
    chain = layers * -(-(32 if case["rows"] <= 256 else 4) // len(layers))
    layers[0](x)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in chain:
            layer(x)

    def replay(times: int) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(times):
            graph.replay()
        stop.record()
        stop.synchronize()
        return 1e3 * start.elapsed_time(stop) / times

    times = max(1, int(10_000 / replay(2)))
    return statistics.median(replay(times) for _ in range(5)) / len(chain)


@torch.no_grad()
def warm(case: dict) -> None:
    """Humming compiles its kernels on first use, and keeps them on disk."""
    weight = torch.randn(case["n"], case["k"], dtype=torch.bfloat16, device="cuda")
    humming(weight, case)(torch.ones(1, case["k"], dtype=torch.bfloat16, device="cuda"))


@torch.no_grad()
def main() -> None:
    cases = json.loads(sys.argv[1])
    cores, spawn = min(16, len(os.sched_getaffinity(0))), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(cores, spawn) as pool:
        for case in cases:
            if case["rows"] == 1 and humming in peers_for(case):
                pool.submit(warm, case)  # a failure here comes again below, and is reported there
    for case in cases:
        for peer in peers_for(case):
            try:
                layers = copies(peer, json.dumps({**case, "rows": None}))
                result = {"us": microseconds(layers, case)}
            except Exception as error:  # a peer that is absent or refuses a shape is reported
                result = {"failed": f"{type(error).__name__}: {error}"[:300]}
            print(json.dumps({**case, "by": peer.__name__, **result}), flush=True)


if __name__ == "__main__":
    main()
