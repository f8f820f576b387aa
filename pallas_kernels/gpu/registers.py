"""Short programs on 32-bit registers, each holding two neighbouring elements of an array.

Pallas splits 16-bit bit operations per element, which doubles their cost. So a program is emitted
as PTX for a GPU, and evaluated with jnp for the interpreter. It is a list of
`(operation, target, *sources)`. Register `w` is the input, and `o0`, `o1`, ... are the outputs.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

Program = list[tuple[Any, ...]]


def _bytes(word: Array) -> list[Array]:
    return [word >> shift & 255 for shift in range(0, 32, 8)]


def _permute(a: Array, b: Array, selector: Array) -> Array:  # no selector here sets bit 3
    picks = [selector >> 4 * i & 7 for i in range(4)]
    picked = [jnp.where(pick < 4, a, b) >> 8 * (pick & 3) & 255 for pick in picks]
    return picked[0] | picked[1] << 8 | picked[2] << 16 | picked[3] << 24


_OPERATIONS: dict[str, tuple[str, Any]] = {
    "and": ("and.b32 {}, {}, {}", jnp.bitwise_and),
    "shl": ("shl.b32 {}, {}, {}", jnp.left_shift),
    "shr": ("shr.b32 {}, {}, {}", jnp.right_shift),
    "mad": ("mad.lo.u32 {}, {}, {}, {}", lambda a, b, c: a * b + c),
    "and_or": ("lop3.b32 {}, {}, {}, {}, 0xEA", lambda a, b, c: a & b | c),
    "blend": ("lop3.b32 {}, {}, {}, {}, 0xE4", lambda a, b, mask: a & mask | b & ~mask),
    "permute": ("prmt.b32 {}, {}, {}, {}", _permute),
    "dot": (
        "dp4a.u32.u32 {}, {}, {}, {}",
        lambda a, b, c: sum(map(jnp.multiply, _bytes(a), _bytes(b)), c),
    ),
    "load": ("ld.shared.b32 {}, [{}]", None),
}


def evaluate(
    program: Program, words: Array, scalars: dict[str, Array], dtype: Any, memory: Any
) -> list[Array]:
    """`memory` is what "load" reads, as uint32 from address 0."""
    pairs = lax.bitcast_convert_type(words.reshape(-1, 2), f"uint{16 * words.dtype.itemsize}")
    values = {**scalars, "w": pairs.astype(jnp.uint32)}
    for op, target, *sources in program:
        args = [values[s] if isinstance(s, str) else jnp.uint32(s) for s in sources]
        values[target] = (
            jnp.take(memory, args[0] // 4) if op == "load" else _OPERATIONS[op][1](*args)
        )
    results = [lax.bitcast_convert_type(values[name], dtype) for name in _outputs(program)]
    return [result.reshape(words.shape) for result in results]


def emit(
    program: Program, words: Array, scalars: dict[str, Array], dtype: Any, layout: Any
) -> list[Array]:
    outputs = _outputs(program)
    operands = {name: f"${i}" for i, name in enumerate([*outputs, "w", *scalars])}
    temporaries = sorted({target for _, target, *_ in program} - set(operands))
    lines = [
        _OPERATIONS[op][0].format(*(operands.get(a, a) for a in args)) for op, *args in program
    ]
    ptx = f"{{ .reg .b32 {', '.join(temporaries)}; {'; '.join(lines)}; }}"
    constraints = ",".join(["=&r"] * len(outputs) + ["r"] * (1 + len(scalars)))

    def run_one(register: Any, uniform: list[Any]) -> list[Any]:
        i32 = ir.IntegerType.get_signless(32)
        word = mgpu.utils.bitcast(register, ir.IntegerType.get_signless(16 * words.dtype.itemsize))
        args = [word if word.type == i32 else llvm.zext(i32, word), *uniform]
        if len(outputs) == 1:
            return [llvm.inline_asm(i32, args, ptx, constraints)]
        struct: Any = llvm.inline_asm(
            llvm.StructType.get_literal([i32] * len(outputs)), args, ptx, constraints
        )
        return [llvm.extractvalue(i32, struct, [i]) for i in range(len(outputs))]

    @plgpu.inline_mgpu(
        arg_types=(layout, *[plgpu.Layout.WG_SPLAT(())] * len(scalars)),
        return_type=[plgpu.ShapeDtypeStruct(words.shape, dtype, layout)] * len(outputs),
    )
    def run_all(_: Any, packed: Any, *splats: Any) -> list[Any]:
        pair = ir.VectorType.get([2], mgpu.utils.dtype_to_ir_type(dtype))
        uniform = [splat.registers.item() for splat in splats]
        results = [np.empty_like(packed.registers) for _ in outputs]
        for at, register in np.ndenumerate(packed.registers):
            for result, value in zip(results, run_one(register, uniform), strict=True):
                result[at] = mgpu.utils.bitcast(value, pair)
        return [
            mgpu.FragmentedArray(_registers=result, _layout=packed.layout, _is_signed=None)
            for result in results
        ]

    return run_all(words, *scalars.values())


def lane_address(ref: Any) -> Array:
    """The address of word i of a ref in shared memory, in lane i of each warp."""
    scalar = plgpu.ShapeDtypeStruct((), np.dtype("uint32"), plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=scalar)
    def address(_: Any, memory: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        start = llvm.ptrtoint(i32, mgpu.utils.memref_ptr(memory))
        ptx = "{ .reg .b32 lane; mov.u32 lane, %laneid; mad.lo.u32 $0, lane, 4, $1; }"
        own: Any = llvm.inline_asm(i32, [start], ptx, "=r,r")
        return mgpu.FragmentedArray.splat(own, (), is_signed=False)

    return address(ref)


def _outputs(program: Program) -> list[str]:
    return sorted(target for _, target, *_ in program if target.startswith("o"))
