"""A grouped product on the CPU: each block of rows runs an ordinary kernel on a job of its own.

The whole job describes one matrix and one block. After the stack's leaves come two more operands:
int32[3, blocks] with each block's group, first row and count, and each leaf's bytes per matrix.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxint4.core.formats.packing import round_up
from jaxint4.ops.cpu import floats, threads
from jaxint4.ops.cpu.ir import I32, I64, PTR, VOID, Function, Value
from jaxint4.ops.cpu.job import Job, Part, Sizes
from jaxint4.ops.matmul import groups
from jaxint4.ops.matmul.cpu import plan
from jaxint4.ops.matmul.cpu.kernel import Kernel, Packing
from jaxint4.ops.matmul.groups import Blocks, Grouped
from jaxint4.ops.matmul.product import Product

_NUMBERS = len(Sizes._fields) + len(Part._fields)


def lay_out(
    x: Array, weight: Grouped, product: Product, kernel: Kernel
) -> tuple[Sizes, list[Part], Blocks]:
    """A block has room for twice the mean group, so that most matrices are decoded only once."""
    room = 2 * groups.mean_rows(len(x), weight.edges) - 1
    size = round_up(min(room, plan.MAX_BLOCK_ROWS.get(kernel.method, room)), kernel.rows)
    size = kernel.rows if kernel.method == "sums" else size  # which holds all its rows' totals
    blocks, block = groups.cut(weight.edges, len(x), size), x[:1].repeat(size, 0)
    one, parts = plan.lay_out(block, (weight.outline(),), product, kernel)
    count = len(blocks.owners)
    workers = plan.workers_for(-(-size // 4) * count * one.depth * one.columns)
    sizes = one._replace(
        rows=len(x),
        blocks=count,
        block_rows=size,
        tasks=count * one.strips,
        threads=min(workers, count * one.strips),
        prepare_threads=min(threads.thread_limit(), count, x.size // plan.COPIES_PER_THREAD),
    )
    return sizes, parts, blocks


def operands(weight: Grouped, blocks: Blocks) -> list[Array]:
    leaves = jax.tree.leaves(weight.stack)
    strides = np.array([leaf.nbytes // len(leaf) for leaf in leaves], np.int64).view(np.int32)
    return [*leaves, jnp.stack([blocks.owners, blocks.firsts, blocks.counts]), jnp.asarray(strides)]


def emit(
    prepare: Function, compute: Function, kernel: Kernel, emit_one: Callable[..., None]
) -> None:
    """`emit_one(prepare, compute)` writes the two stages for one matrix."""
    names = "prepare_block", "compute_block"
    emit_one(*(Function(prepare.module, name, VOID, PTR, I64) for name in names))
    for fn, name in zip((prepare, compute), names, strict=True):
        record, index = fn.arguments
        job = Job(record)
        per_block = job.block_rows if fn is prepare else job.strips
        own, rows = _job_of_block(record, index // per_block, kernel)
        with fn.when(index % per_block < rows if fn is prepare else rows > 0):
            fn.call(name, VOID, own, index % per_block)


def _job_of_block(record: Value, block: Value, kernel: Kernel) -> tuple[Value, Value]:
    """Returns the block's own record, and its count of rows with the padding."""
    fn, job = record.fn, Job(record)
    leaves = kernel.weight.leaves if isinstance(kernel.weight, Packing) else 1
    addresses = [(record + 8 * (_NUMBERS + i)).load(PTR) for i in range(3 + leaves + 2)]
    *stack, table, strides = addresses[3:]
    owner, first, count = (
        (table + (job.blocks * row + block) * 4).load(I32).cast("sext", I64) for row in range(3)
    )
    rows = (count + (kernel.rows - 1)) // kernel.rows * kernel.rows
    if kernel.method in plan.MAX_BLOCK_ROWS:
        height = rows.max(1)
    else:
        height = fn.const(I64, 1 if kernel.method in plan.READ_WHOLE_ROWS else kernel.rows)
    own = fn.allocate(I64, _NUMBERS + 3 + leaves)
    fn.copy(own, record, fn.const(I64, 8 * _NUMBERS))
    for name, value in {"rows": count, "blocks": rows // height, "block_rows": height}.items():
        (own + 8 * Sizes._fields.index(name)).store(value)
    moved = [
        job.result + first * job.columns * floats.STORAGE[kernel.out_type].size,
        job.scratch + block * job.block_rows * job.spans * kernel.span_bytes,
        job.x + first * job.depth * floats.STORAGE[kernel.x_type].size,
        *(leaf + owner * (strides + 8 * i).load(I64) for i, leaf in enumerate(stack)),
    ]
    for i, address in enumerate(moved):
        (own + 8 * (_NUMBERS + i)).store(address)
    return own, rows
