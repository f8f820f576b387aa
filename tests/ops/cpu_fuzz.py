"""Runs random products between guard pages: alone, from several threads, and after a fork.

    python -m tests.ops.cpu_fuzz FIRST_SEED END_SEED

It replaces parts of JAX and may end in a segmentation fault, so it needs a process of its own.
"""

import concurrent.futures
import ctypes
import functools
import itertools
import mmap
import os
import sys
import warnings

import jax
import numpy as np

from jaxint4.ops.cpu import ffi, processor
from jaxint4.ops.matmul import cpu
from tests.ops.cpu_cases import REMOVED, assert_right, random_case, without

CASES = 20  # for each seed and instruction set


def guarded(array, side):
    """A copy that starts (side 0) or ends (side 1) at a page that faults when touched."""
    page, size = mmap.PAGESIZE, array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + side * (size - array.nbytes)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def call_handler(handler, operands, results, plan):
    """Stands in for XLA, so that the test decides where every buffer lies."""
    alive = []

    def block(slots):
        alive.append(np.array(slots, np.uint64))
        return alive[-1].ctypes.data

    def struct(fields):
        by_slot = {ffi.OFFSETS[name] // 8: value for name, value in fields.items()}
        return block([by_slot.get(slot, 0) for slot in range(24)])

    def buffers(arrays):
        return block([struct({"Buffer.data": array.ctypes.data}) for array in arrays])

    attribute = struct({"Array.size": plan.size, "Array.data": plan.ctypes.data})
    frame = {
        "CallFrame.args.size": len(operands),
        "CallFrame.args.args": buffers(operands),
        "CallFrame.rets.rets": buffers(results),
        "CallFrame.attrs.attrs": block([attribute]),
    }
    assert handler(struct(frame)) is None


def stand_in_for_xla():
    """From now on `cpu.multiply` calls the machine code itself, and starts no backend."""
    handlers = {}

    def call(target, types, *operands, plan):
        outcomes = []
        for side in (0, 1):
            # Bytes of 255 are NaNs, which spoil the result if read before they are written.
            blanks = (np.full(t.size * t.dtype.itemsize, 255, np.uint8) for t in types)
            results = [guarded(blank, side) for blank in blanks]
            copies = [guarded(operand, side) for operand in operands]
            call_handler(handlers[target], copies, results, plan)
            assert [a.tobytes() for a in copies] == [a.tobytes() for a in operands]
            outcomes.append(results[0])
        assert np.array_equal(*outcomes)
        return outcomes[0].view(types[0].dtype).reshape(types[0].shape), None

    jax.ffi.pycapsule = lambda handler: handler
    jax.ffi.register_ffi_target = lambda name, handler, **_: handlers.update({name: handler})
    jax.ffi.ffi_call = lambda target, types: functools.partial(call, target, types)


def try_cases(rng):
    cases = [random_case(rng) for _ in range(CASES)]
    os.environ["JAXINT4_NUM_THREADS"] = "1"
    alone = [cpu.multiply(*case[:3]) for case in cases]
    for result, case in zip(alone, cases, strict=True):
        assert_right(result, *case)

    def agrees(index):
        return cpu.multiply(*cases[index][:3]).tobytes() == alone[index].tobytes()

    os.environ["JAXINT4_NUM_THREADS"] = str(rng.integers(2, 8))
    with concurrent.futures.ThreadPoolExecutor(4) as callers:
        verdicts = callers.map(agrees, [*range(CASES)] * 2)
        if (child := os.fork()) == 0:  # while the others multiply
            os._exit(0 if all(map(agrees, range(CASES))) else 1)
        assert all(verdicts)
    assert os.waitpid(child, 0)[1] == 0


def main():
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    stand_in_for_xla()
    seeds = range(*map(int, sys.argv[1:]))
    for seed, (number, name) in itertools.product(seeds, enumerate(REMOVED)):
        print(seed, name, flush=True)
        processor.host = functools.partial(without, name)
        try_cases(np.random.default_rng([seed, number, CASES]))


if __name__ == "__main__":
    main()
