"""What a kernel is compiled for. Sizes are left out, so one kernel serves every layer.

The kernels' terms: an octet is 8 consecutive inputs. A span is the inputs that one pass of an inner
loop covers. A strip is the columns, and a block the rows, that one task computes. A tile is the
sums that are held in registers. Digits are the bytes of an activation in fixed point.
"""

import dataclasses
import math
from typing import Literal

from jaxint4.ops.cpu.processor import Processor
from jaxint4.ops.matmul.activations import RUN

# The module in `loops` that computes the product. "dots" and "sums" are in `loops.dense`.
Method = Literal["streamed", "transposed", "blocked", "rounded", "dots", "sums"]
# The classes in `arithmetic`, and "bytes" for `loops.rounded`.
Arithmetic = Literal["floats", "pairs", "digits", "bytes"]

OCTET = 8  # inputs in a word of 4-bit codes, and the unit that all depths are padded to


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a quantized weight is stored.

    Attributes:
        bits: The width of one code.
        levels: The value of each code, or None for an integer grid.
        has_zeros: Whether zero points are stored.
        group: Inputs that share a scale, or None if all do.
        scale_type: The name of the stored scales' type.
        has_meta_scales: Whether the scales are double-quantized.
    """

    bits: int
    levels: tuple[float, ...] | None
    has_zeros: bool
    group: int | None
    scale_type: str
    has_meta_scales: bool

    @property
    def leaves(self) -> int:
        return 2 + self.has_zeros + self.has_meta_scales


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One piece of machine code.

    Attributes:
        weight: A packing, or the name of a dense weight's type.
        rows: The rows of x in one tile of sums, which is held in registers.
        vectors: The width of that tile, in SIMD vectors.
        span: The most inputs that one pass over a tile covers.
        largest_code: The largest integer that x is rounded to, or 0 if x is not rounded.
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
        """The most groups that one run of rounded activations overlaps."""
        length = self.group or RUN
        return -(-(length - math.gcd(length, RUN) + RUN) // length)

    @property
    def octet_bytes(self) -> int:
        """The size of eight prepared activations."""
        return OCTET * {"bytes": 1, "pairs": 2}.get(self.arithmetic, 4)

    @property
    def span_bytes(self) -> int:
        """The size of one row's prepared span. Integers are stored with their sums and scale."""
        return (self.span_octets + (self.arithmetic in ("digits", "bytes"))) * self.octet_bytes

    @property
    def digits(self) -> int:
        """The bytes of one activation in fixed point."""
        return 3 if self.x_type == "bfloat16" else 4

    def span_count(self, depth: int) -> int:
        if self.method == "rounded":
            return -(-depth // RUN) * self.spans_per_run
        whole, rest = divmod(depth, self.group or depth)
        return whole * -(-(self.group or depth) // self.span) + -(-rest // self.span)
