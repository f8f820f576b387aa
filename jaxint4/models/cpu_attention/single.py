"""The loop for one new token: it streams the keys, then the values."""

import math

from jaxint4.models.cpu_attention.heads import Heads, larger, power_of_two
from jaxint4.ops.cpu.ir import F32, Value, Variable

LANES = 16
_PREFETCH_BYTES = 4096


def attend(heads: Heads, task: Value) -> None:
    """A task is one query head of one sequence."""
    fn, config = task.fn, heads.config
    row, head = task // config.heads, task % config.heads
    query, (keys, values) = heads.query(row, head), heads.cache(row, head)
    first, stop = heads.visible(heads.position(row))
    scores = heads.job.scratch + task * (heads.slots + LANES) * 4

    def stream(address: Value) -> Value:
        for line in range(0, heads.stride, 64):
            (address + (_PREFETCH_BYTES + line)).prefetch()
        return heads.load(address)

    with fn.loop(stop, start=first) as slot:
        (scores + slot * 4).store((query * stream(keys + slot * heads.stride)).reduce("fadd"))
    (scores + stop * 4).store(fn.const(F32 * LANES, -math.inf))
    total = _exponentiate(scores, first, stop)

    mixed = Variable(fn.const(query.type, 0))
    with fn.loop(stop, start=first) as slot:
        weight = (scores + slot * 4).load(F32).splat(config.head_dim)
        mixed.set(fn.fma(weight, stream(values + slot * heads.stride), mixed.get()))
    heads.write_result(row, head, mixed.get(), total)


def _exponentiate(scores: Value, first: Value, stop: Value) -> Value:
    """Replaces each score s by 2 ** (s - the largest), and returns their sum."""
    fn, kind = scores.fn, F32 * LANES
    peaks, sums = Variable(fn.const(kind, -math.inf)), Variable(fn.const(kind, 0))
    with fn.loop(stop, LANES, first) as slot:
        peaks.set(larger((scores + slot * 4).load(kind), peaks.get()))
    peak = peaks.get().reduce("fmax").splat(LANES)
    with fn.loop(stop, LANES, first) as slot:
        weights = power_of_two((scores + slot * 4).load(kind) - peak)
        (scores + slot * 4).store(weights)
        sums.set(sums.get() + weights)
    return sums.get().reduce("fadd")
