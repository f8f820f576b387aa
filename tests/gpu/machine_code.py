"""Compiles the tested kernels for one architecture with no GPU, and prints what came out as JSON.

It needs a process of its own: XLA keeps the first architecture that it compiles for.
"""

import collections
import functools
import json
import os
import pathlib
import re
import subprocess
import sys
from unittest import mock

import jax
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils

import jaxint4 as j4
from jaxint4.ops.matmul import gpu
from pallas_kernels.gpu.mosaic import Target
from tests.gpu import attention_cases
from tests.gpu.cases import CASES, SYMMETRIC, Case

DUMPS = pathlib.Path(os.environ.get("MOSAIC_GPU_DUMP_TO", "."))


def full_size_cases(sm):
    rows = [(1, False), (16, False), (64, False), (2048 if sm == 90 else 32, True)]
    rows += [(2048, False)] * (sm == 90)
    formats = [SYMMETRIC, j4.INT4, j4.NF4] if sm == 90 else [j4.INT4]
    return [Case(fmt, m, 8192, (8192,), None, back, sm=sm) for fmt in formats for m, back in rows]


def tool(name, *args):
    import nvidia  # optional, and pytest imports this module to look for doctests

    [program] = (p for root in nvidia.__path__ for p in pathlib.Path(root).glob(f"*/bin/{name}"))
    return subprocess.check_output([program, *args], text=True, stderr=subprocess.STDOUT)


def absent_device(target):
    major, minor = divmod(target.sm, 10)
    features = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    config = f"""platform_name: "CUDA" gpu_device_info {{
        cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
        core_count: {target.cores} device_memory_size: {80 << 30} threads_per_warp: 32
        threads_per_block_limit: 1024 threads_per_core_limit: 2048
        shared_memory_per_block: {48 << 10} shared_memory_per_block_optin: {target.shared_bytes}
        block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535 }}"""
    jax.devices()  # loads the CUDA plugin
    topology = topologies.get_topology_desc("aot", "cuda", topology="1x1x1", target_config=config)
    return jax.sharding.make_single_device_sharding(topology.devices[0])


def inspect(fn, operands, target, rows):
    for old in DUMPS.iterdir():
        old.unlink()
    sharding = absent_device(target)
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), operands
    )
    with mock.patch.object(utils, "_infer_arch", lambda: divmod(target.sm, 10)):  # else Hopper
        jax.jit(fn).lower(*shapes).compile()
    ptx = max(DUMPS.glob("*.ptx"), key=lambda path: path.stat().st_size)
    architecture, binary = re.search(r"\.target (\w+)", ptx.read_text())[1], DUMPS / "kernel.cubin"
    report = tool("ptxas", "-v", f"-arch={architecture}", ptx, "-o", binary)
    loop = main_loop(tool("nvdisasm", "-c", binary))
    resources = "".join(path.read_text() for path in DUMPS.glob("*resources*"))
    return {
        "spilled": int(re.search(r"(\d+) bytes spill", report)[1]),
        "serialized": "Performance Loss" in report,
        "shared": max(map(int, re.findall(r"smem_scratch_bytes=(\d+)", resources))),
        # A matrix instruction takes 8 weights from each thread; counting them undoes unrolling.
        "per_weight": loop.total() / 8 / (loop["HGMMA"] or loop["HMMA"] / (rows // 8)),
    }


def main_loop(assembly):
    """Counts the opcodes of the shortest loop with a matrix instruction, or of the whole kernel."""
    opcodes, labels, loops = [], {}, []
    for line in assembly.splitlines():
        if label := re.match(r"\s*(\.L_\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?(\w+)", line):
            opcodes.append(instruction[1])
            jump = re.search(r"BRA.*(\.L_\w+)", line)
            if jump and jump[1] in labels:
                loops.append(opcodes[labels[jump[1]] :])
    products = [loop for loop in [*loops, opcodes] if {"HGMMA", "HMMA"} & set(loop)]
    return collections.Counter(min(products, key=len))


def inspect_product(case, target):
    def zeros():
        x = jax.numpy.zeros(
            (case.rows, case.outputs[0] if case.transposed else case.inputs), case.dtype
        )
        dense = (jax.numpy.zeros((case.inputs, outputs)) for outputs in case.outputs)
        return x, tuple(j4.quantize(w, case.fmt).with_layout("tiles") for w in dense)

    operands = jax.eval_shape((lambda: case.operands()) if case.sizes else zeros)
    plan = case.plan(*operands, target)
    fn = functools.partial(gpu.run, product=case.product(), plan=plan)
    return inspect(fn, operands, target, plan.tiling.rows)


if __name__ == "__main__":
    target = Target(int(sys.argv[1]))
    small = [case for case in CASES if case.sm == target.sm]
    steps = attention_cases.CASES if target.has_wgmma else []
    found = {
        "small": {str(case): inspect_product(case, target) for case in small},
        "full": {str(case): inspect_product(case, target) for case in full_size_cases(target.sm)},
        "attention": {str(c): inspect(c.attend, c.operands(), target, 8) for c in steps},
    }
    print(json.dumps(found))
