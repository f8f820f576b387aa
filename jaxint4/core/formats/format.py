"""`Format`: an element grid, a scale codec, an offset and a group size."""

import dataclasses
import math
import numbers
from typing import Literal, get_args

from jaxint4.core.formats.elements import ELEMENTS, Elements, Table
from jaxint4.core.formats.offsets import NoOffset, ZeroPoints
from jaxint4.core.formats.scales import DoubleQuantized, ScaleCodec

GridName = Literal["int4", "nf4", "fp4", "int8"]
DoubleQuant = Literal["int8", "fp8"]
Activations = Literal["int8", "int4"]

ROTATIONS = tuple(2**power for power in range(1, 11))
_STRIDE_UNITS = {"int8": 1, "fp8": 16}


@dataclasses.dataclass(frozen=True)
class Format:
    """How a weight is quantized: the values that its codes stand for, and its scales.

    Attributes:
        grid: "int4", "nf4", "fp4", or "int8" for the layers that need more.
        group_size: Consecutive inputs that share a scale; None for one scale per output channel.
        symmetric: Integer grids only: no zero points.
        double_quant: Store scales in 8 bits, in blocks of 256 with a 32-bit meta-scale.
        table: Sixteen levels in place of those of "nf4" or "fp4", at any magnitude.
        activations: What products round their inputs to: "int8" for W4A8, "int4" for W4A4.
        rotation: Store the weight rotated, in Hadamard blocks of this many inputs. Products then
            rotate their inputs to match.

    Example:
        >>> Format(group_size=128, symmetric=True).bits_per_weight(4096)
        4.125
    """

    grid: GridName = "int4"
    group_size: int | None = 64
    symmetric: bool = False
    double_quant: DoubleQuant | None = None
    table: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    activations: Activations | None = None
    rotation: int | None = None

    def __post_init__(self) -> None:
        choices = {
            "grid": get_args(GridName),
            "double_quant": (None, *get_args(DoubleQuant)),
            "activations": (None, *get_args(Activations)),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, got {value!r}.")
        if self.rotation is not None:
            if self.rotation not in ROTATIONS:
                raise ValueError(
                    f"rotation must be None or a power of two from 2 to {ROTATIONS[-1]}, such as "
                    f"64; got {self.rotation!r}."
                )
            object.__setattr__(self, "rotation", int(self.rotation))
        if not isinstance(self.symmetric, bool):
            raise TypeError(f"symmetric must be True or False, got {self.symmetric!r}.")
        if self.table is not None:
            table, usual = tuple(map(float, self.table)), ELEMENTS[self.grid].levels
            if not usual or len(table) != 16 or not all(map(math.isfinite, table)):
                raise ValueError(f"A table is 16 finite levels for nf4 or fp4, got {self.table}.")
            if not any(table):
                raise ValueError("A table needs a level other than zero.")
            object.__setattr__(self, "table", None if table == usual else table)
        if self.symmetric and self.levels:
            raise ValueError(f"symmetric applies to integer grids only; {self.grid} is a table.")
        size = self.group_size
        if size is None:
            return
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise TypeError(f"group_size must be an integer or None, got {size!r}.")
        if size < 1:
            raise ValueError(
                f"group_size must be positive, got {size}. None gives one scale per channel."
            )
        object.__setattr__(self, "group_size", int(size))

    def __str__(self) -> str:
        kind = "" if self.levels else " symmetric" if self.symmetric else " asymmetric"
        group = f"group {self.group_size}" if self.group_size else "per channel"
        scales = f", {self.double_quant} scales" if self.double_quant else ""
        extras = f", rotation {self.rotation}" if self.rotation else ""
        extras += f", {self.activations} activations" if self.activations else ""
        return f"{self.grid}{' with other levels' if self.table else kind}, {group}{scales}{extras}"

    @property
    def plain(self) -> "Format":
        """This format without `activations` and `rotation`, which act on a product's inputs."""
        return dataclasses.replace(self, activations=None, rotation=None)

    @property
    def elements(self) -> Elements:
        return Table(self.table) if self.table else ELEMENTS[self.grid]

    @property
    def offset(self) -> NoOffset | ZeroPoints:
        return NoOffset(self.elements) if self.symmetric or self.levels else ZeroPoints(self.bits)

    @property
    def scale_codec(self) -> ScaleCodec:
        if self.double_quant is None:
            return ScaleCodec()
        # Clipping a group by the same fraction costs a finer grid many more steps.
        return DoubleQuantized(_STRIDE_UNITS[self.double_quant], round_up=self.bits > 4)

    @property
    def bits(self) -> int:
        """Bits in one code."""
        return self.elements.bits

    @property
    def levels(self) -> tuple[float, ...] | None:
        """The value of each code at scale 1, or None for an integer grid."""
        return self.elements.levels

    @property
    def has_zero_points(self) -> bool:
        return isinstance(self.offset, ZeroPoints)

    @property
    def midpoint(self) -> int:
        """The stored code that stands for zero on a symmetric grid."""
        return 1 << (self.bits - 1)

    def group_length(self, inputs: int) -> int:
        """Weights in one whole group of a matrix with this many inputs."""
        return min(self.group_size or inputs, inputs)

    def group_count(self, inputs: int) -> int:
        """Groups in one output channel, a short last one included."""
        return -(-inputs // self.group_length(inputs))

    def kernel_group(self, inputs: int) -> int | None:
        """The group size, or None if one group covers all these inputs."""
        return self.group_size if self.group_count(inputs) > 1 else None

    def bits_per_weight(self, inputs: int, scale_bits: int = 16) -> float:
        """Bits for codes, scales and zero points, not counting padding."""
        per_group = self.scale_codec.bits(scale_bits) + self.offset.bits
        return self.bits + per_group * self.group_count(inputs) / inputs


INT4 = Format()
NF4 = Format("nf4", 64, double_quant="int8")
