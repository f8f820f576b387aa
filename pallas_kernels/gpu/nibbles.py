"""Turning packed nibbles into 16-bit floats, two at a time, in registers."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.gpu import registers
from pallas_kernels.gpu.plan import Plan
from pallas_kernels.gpu.registers import Program


class Table(NamedTuple):
    """A grid's levels, ready for a lookup.

    Attributes:
        scalars: The registers that the lookup reads.
        memory: The shared memory that it reads, in the interpreter.
    """

    scalars: dict[str, Array]
    memory: Array | None = None


def bias(dtype: np.dtype) -> int:
    """The power of two whose last mantissa bit is worth 1: bias + nibble needs only an OR."""
    return 2 ** jnp.finfo(dtype).nmant


def bias_bits(dtype: np.dtype) -> int:
    return int(np.asarray(bias(dtype), dtype).view(np.uint16))


def table_words(plan: Plan) -> np.ndarray:
    """The levels as the lookup wants them, in uint32.

    In shared memory, each byte has its two levels, repeated for each lane to avoid bank
    conflicts. In registers, four words of low bytes come before four of high bytes.
    """
    levels = np.asarray(plan.problem.levels, plan.problem.dtype).view(np.uint16)
    if plan.shares_table:
        return np.repeat(levels.astype(np.uint32)[:, None] << 16 | levels, 32)
    return levels.view(np.uint8).reshape(16, 2).T.ravel().view(np.uint32)


def open_table(plan: Plan, ref: Any) -> Table:
    if not plan.shares_table:
        return Table({f"c{i}": ref[i] for i in range(8)})
    if plan.target.interpret:
        return Table({"start": jnp.uint32(0)}, ref[...])
    return Table({"start": registers.lane_address(ref)})


def planes(
    plan: Plan, words: Array, shift: Array | int, table: Table | None, layout: Any
) -> list[Array]:
    """Returns one array for each nibble of `words >> shift`: its level, or else bias + nibble."""
    dtype = plan.problem.dtype
    if table is None:
        program, table = _biased(dtype), Table({})
    else:
        program = _look_up_pairs() if plan.shares_table else _look_up_bytes()
    operands = table._replace(scalars={"shift": jnp.asarray(shift), **table.scalars})
    return _run(plan, [("shr", "v", "w", "shift"), *program], words, operands, dtype, layout)


def paired_scales(plan: Plan, codes: Array, meta: Array, layout: Any) -> Array:
    """Decodes double-quantized scales. Two share a register: the subtraction never borrows."""
    program: Program = [("permute", "t", "w", 0, 0x4140), ("mad", "o0", "t", "stride", "top")]
    operands = Table({"top": (meta >> 16) * 0x10001, "stride": -(meta & 0xFFFF)})
    return _run(plan, program, codes, operands, jnp.bfloat16, layout)[0]


def _run(
    plan: Plan, program: Program, words: Array, operands: Table, dtype: Any, layout: Any
) -> list[Array]:
    scalars = {name: value.astype(jnp.uint32) for name, value in operands.scalars.items()}
    if plan.target.interpret:
        return registers.evaluate(program, words, scalars, dtype, operands.memory)
    return registers.emit(program, words, scalars, dtype, layout)


def _biased(dtype: np.dtype) -> Program:
    program: Program = []
    for p in range(4):
        program += [
            ("shr", "t", "v", 4 * p),
            ("and_or", f"o{p}", "t", 0x000F000F, bias_bits(dtype) * 0x10001),
        ]
    return program


def _look_up_pairs() -> Program:
    """Gathers each pair's nibbles into a byte, and a byte dot product makes that an address."""
    program: Program = [
        ("shr", "t", "v", 12),
        ("blend", "even", "v", "t", 0x0F0F0F0F),
        ("shl", "t", "v", 12),
        ("blend", "uneven", "t", "v", 0x0F0F0F0F),
    ]
    for p, (source, byte) in enumerate([("even", 0), ("uneven", 2), ("even", 1), ("uneven", 3)]):
        program += [("dot", "t", source, 128 << 8 * byte, "start"), ("load", f"o{p}", "t")]
    return program


def _look_up_bytes() -> Program:
    """A byte permute reads four entries of eight: read both halves, then choose by bit 3."""
    program: Program = [
        ("permute", "t", "v", "v", 0x3120),
        ("and", "i0", "t", 0x77777777),
        ("shr", "u", "t", 1),
        ("and_or", "m0", "u", 0x44444444, 0x32103210),
        ("shr", "i1", "i0", 16),
        ("shr", "m1", "m0", 16),
    ]
    for half in (0, 1):
        for target, c in (("lo", 0), ("hi", 4)):
            program += [
                ("permute", "t", f"c{c}", f"c{c + 1}", f"i{half}"),
                ("permute", "u", f"c{c + 2}", f"c{c + 3}", f"i{half}"),
                ("permute", target, "t", "u", f"m{half}"),
            ]
        program += [
            ("permute", f"o{2 * half}", "lo", "hi", 0x6240),
            ("permute", f"o{2 * half + 1}", "lo", "hi", 0x7351),
        ]
    return program
