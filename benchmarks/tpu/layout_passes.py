"""Runs Mosaic's layout passes, which cut a kernel into operations on single vector registers.

jaxlib 0.8.1 is the last to ship them, so this file is also a script for an interpreter with that
release: it reads a list of [module, generation] as JSON, and writes the counts for each.
"""

import base64
import collections
import json
import re
import subprocess
import sys
from typing import Any

from jax.experimental.mosaic.dialects import tpu
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

# Reinterpretations, memory traffic and the matrix unit take no slot in the vector unit.
_ELSEWHERE = re.compile(r"constant|bitcast|roll_vectors|load|store|matmul|shape_cast|^scf")


def count(python: str, kernels: list[tuple[str, int]]) -> list[dict[str, Any]]:
    """Takes StableHLO text and a generation for each kernel, and returns what `_count` does."""
    request = json.dumps([(_as_old_text(text), generation) for text, generation in kernels])
    done = subprocess.run([python, __file__], input=request, stdout=subprocess.PIPE, text=True)
    done.check_returncode()
    return json.loads(done.stdout)


def _parse(source: str | bytes, passes: str) -> ir.Module:
    context = mlir.make_ir_context()
    tpu.register_dialect(context)
    context.allow_unregistered_dialects = True
    with context:
        module = ir.Module.parse(source)
        pipeline = f"builtin.module(mosaic-serde{{serialize=false}},{passes})"
        PassManager.parse(pipeline).run(module.operation)
    return module


def _as_old_text(stablehlo: str) -> str:
    body = base64.b64decode(re.findall(r"body\\22: ?\\22([^\\]+)", stablehlo)[0])
    module = _parse(body, "mosaic-serde{serialize=true target-version=9}")
    return module.operation.get_asm(print_generic_op_form=True)


def _count(text: str, generation: int) -> dict[str, Any]:
    """Returns the operations by name, in the kernel's loop and outside it, or the refusal."""
    chip = f"hardware-generation={generation} sublane-count=8 lane-count=128"
    depth = 256 if generation >= 6 else 128
    unit = f"mxu-contracting-size={depth} mxu-noncontracting-size={depth}"
    passes = (
        f"tpu-infer-memref-layout{{{chip}}}",
        f"tpu-canonicalize-mosaic{{hardware-generation={generation}}},canonicalize",
        f"tpu-infer-vector-layout{{{chip}}},tpu-relayout-insertion{{{chip}}}",
        f"tpu-apply-vector-layout{{{chip} {unit} max-sublanes-in-scratch=64}},canonicalize,cse",
    )
    try:
        module = _parse(text, f"func.func({','.join(passes)})")
    except ir.MLIRError as error:
        return {"refused": str(error)[:600]}
    counts: dict[str, Any] = {"loop": collections.Counter(), "once": collections.Counter()}

    def visit(operation: ir.Operation, where: str) -> None:
        name = operation.name
        on_vectors = any(isinstance(result.type, ir.VectorType) for result in operation.results)
        if on_vectors and not _ELSEWHERE.search(name):
            counts[where][name] += 1
        for block in (block for region in operation.regions for block in region):
            for inner in block:
                visit(inner.operation, "loop" if name == "scf.for" else where)

    visit(module.operation, "once")
    return counts


if __name__ == "__main__":
    json.dump([_count(*kernel) for kernel in json.load(sys.stdin)], sys.stdout)
