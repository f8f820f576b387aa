"""The record that tells compiled code the sizes and addresses of one call.

It is an array of 64-bit slots: the `Sizes`, a `Part` for each weight, and then the addresses of the
result, the scratch memory, x and each weight's leaves.
"""

from typing import NamedTuple

from jaxint4.ops.cpu.ir import I64, PTR, Value, Variable


class Sizes(NamedTuple):
    rows: int
    depth: int  # the length of the contracted axis
    columns: int  # in the whole result
    spans: int  # pieces that a row of x is cut into
    blocks: int  # how many blocks the rows are cut into
    block_rows: int
    strips: int  # how many strips the columns of all the weights are cut into
    strip_columns: int
    octets: int  # a packed weight's padded inputs, in eights
    groups: int  # a packed weight's rows of scales
    parts: int
    tasks: int
    threads: int
    prepare_threads: int


class Part(NamedTuple):
    """Where one weight's columns are in the result."""

    first_strip: int
    first_column: int
    columns: int


class Strip(NamedTuple):
    """The columns that one task computes."""

    number: Value  # within its weight
    column: Value  # the first, in the result
    columns: Value
    leaves: list[Value]


class Job:
    """Generated code's view of the record. Each field of `Sizes` is an attribute."""

    def __init__(self, record: Value) -> None:
        # Loaded here once, since LLVM cannot tell that stores leave the record alone.
        self._sizes = dict(zip(Sizes._fields, _slots(record, len(Sizes._fields)), strict=True))
        self._parts = record + 8 * len(Sizes._fields)
        self._addresses = self._parts + self.parts * (8 * len(Part._fields))
        self.result, self.scratch, self.x = ((self._addresses + i).load(PTR) for i in (0, 8, 16))

    def __getattr__(self, name: str) -> Value:
        return self._sizes[name]

    def strip(self, index: Value, leaves_per_weight: int) -> Strip:
        fn, size = index.fn, 8 * len(Part._fields)
        found = Variable(self.parts - 1)
        with fn.repeat(lambda: index < (self._parts + found.get() * size).load(I64)):
            found.set(found.get() - 1)
        first_strip, first_column, columns = _slots(self._parts + found.get() * size, 3)
        leaves = self._addresses + (found.get() * leaves_per_weight + 3) * 8
        number = index - first_strip
        skipped = number * self.strip_columns
        return Strip(
            number,
            first_column + skipped,
            (columns - skipped).min(self.strip_columns),
            [(leaves + 8 * i).load(PTR) for i in range(leaves_per_weight)],
        )


def _slots(address: Value, count: int) -> list[Value]:
    return [(address + 8 * i).load(I64) for i in range(count)]
