"""What a kernel is compiled for. Sizes are left out, so one kernel serves every layer."""

import dataclasses
import math
from typing import Literal

from jaxint4.ops.cpu.processor import Processor
from jaxint4.ops.matmul.activations import RUN

# Each is the name of the loop that computes it; the last two are in `dense`.
Method = Literal["streamed", "across", "blocked", "rounded", "dots", "sums"]
# See `arithmetic`; the last is that of `rounded`.
Arithmetic = Literal["floats", "pairs", "digits", "bytes"]

OCTET = 8  # inputs in a word of 4-bit codes, and the unit that all depths are padded to


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a quantized weight is stored.

    Attributes:
        bits: In one code.
        levels: The value of each code, or None for an integer grid.
        has_zeros: Whether zero points are stored.
        group: Inputs that share a scale, or None if all do.
        scale_type: A float type's name, or "uint8" if double-quantized.
    """

    bits: int
    levels: tuple[float, ...] | None
    has_zeros: bool
    group: int | None
    scale_type: str

    @property
    def leaves(self) -> int:
        return 2 + self.has_zeros + (self.scale_type == "uint8")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One piece of machine code.

    Attributes:
        weight: A packing, or the name of a dense weight's type.
        rows: Of x, in a tile of sums that is held in registers.
        vectors: Of columns, in that tile.
        span: The most inputs that one pass over a tile covers.
        largest_code: Of the grid that x is rounded to, if it is.
    """

    processor: Processor
    method: Method
    arithmetic: Arithmetic
    weight: Packing | str
    transposed: bool
    x_type: str
    out_type: str
    rows: int
    vectors: int
    span: int
    largest_code: int = 0

    @property
    def lanes(self) -> int:
        return self.processor.lanes

    @property
    def packing(self) -> Packing:
        assert isinstance(self.weight, Packing)
        return self.weight

    @property
    def group(self) -> int | None:
        """The length of the groups that no span may cross."""
        return self.packing.group if self.method in ("streamed", "rounded") else None

    @property
    def span_octets(self) -> int:
        """The most octets that a span touches; a group may start inside one."""
        latest_start = OCTET - math.gcd(self.group or OCTET, OCTET)
        octets = -(-(latest_start + self.span) // OCTET)
        return min(octets, RUN // OCTET) if self.method == "rounded" else octets

    @property
    def spans_per_run(self) -> int:
        """The most groups that a run of rounded activations meets."""
        length = self.group or RUN
        return -(-(length - math.gcd(length, RUN) + RUN) // length)

    @property
    def octet_bytes(self) -> int:
        """Of prepared activations."""
        return OCTET * {"bytes": 1, "pairs": 2}.get(self.arithmetic, 4)

    @property
    def span_bytes(self) -> int:
        """Of one row's prepared activations; integers come with their sums and their unit."""
        return (self.span_octets + (self.arithmetic in ("digits", "bytes"))) * self.octet_bytes

    @property
    def digits(self) -> int:
        """Bytes of fixed point that stand for one activation."""
        return 3 if self.x_type == "bfloat16" else 4

    def span_count(self, depth: int) -> int:
        if self.method == "rounded":
            return -(-depth // RUN) * self.spans_per_run
        whole, rest = divmod(depth, self.group or depth)
        return whole * -(-(self.group or depth) // self.span) + -(-rest // self.span)
