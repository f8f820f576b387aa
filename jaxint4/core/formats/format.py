"""What a quantized weight is made of."""

import dataclasses
import math
import numbers
from typing import Literal, get_args

Grid = Literal["int4", "nf4", "fp4", "int8"]
DoubleQuant = Literal["int8", "fp8"]
Activations = Literal["int8", "int4"]

SCALES_PER_BLOCK = 256
ROTATIONS = tuple(2**power for power in range(1, 11))

# NormalFloat: Dettmers et al., "QLoRA" (2023), appendix E.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
# E2M1 in its own bit order, divided by its largest value.
_FP4 = tuple(sign * value / 6 for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_LEVELS = {"nf4": _NF4, "fp4": _FP4}


@dataclasses.dataclass(frozen=True)
class Format:
    """A grid of levels, and how many weights share each scale.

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

    grid: Grid = "int4"
    group_size: int | None = 64
    symmetric: bool = False
    double_quant: DoubleQuant | None = None
    table: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    activations: Activations | None = None
    rotation: int | None = None

    def __post_init__(self) -> None:
        if self.grid not in get_args(Grid):
            raise ValueError(f"grid must be one of {get_args(Grid)}, got {self.grid!r}.")
        if self.double_quant not in (None, *get_args(DoubleQuant)):
            raise ValueError(
                f"double_quant must be None, 'int8' or 'fp8', got {self.double_quant!r}."
            )
        if self.activations not in (None, *get_args(Activations)):
            raise ValueError(
                f"activations must be None, 'int8' or 'int4', got {self.activations!r}."
            )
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
            table, usual = tuple(map(float, self.table)), _LEVELS.get(self.grid)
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
        """The format of the stored matrix alone, which does nothing to its inputs."""
        return dataclasses.replace(self, activations=None, rotation=None)

    @property
    def bits(self) -> int:
        """Bits in one code."""
        return 8 if self.grid == "int8" else 4

    @property
    def levels(self) -> tuple[float, ...] | None:
        """The value of each code at scale 1, or None for an integer grid."""
        return self.table or _LEVELS.get(self.grid)

    @property
    def has_zero_points(self) -> bool:
        return not (self.symmetric or self.levels)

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

    def bits_per_weight(self, inputs: int, scale_bits: int = 16) -> float:
        """Bits for codes, scales and zero points, padding aside."""
        scale = 8 + 32 / SCALES_PER_BLOCK if self.double_quant else scale_bits
        per_group = scale + self.bits * self.has_zero_points
        return self.bits + per_group * self.group_count(inputs) / inputs


INT4 = Format()
NF4 = Format("nf4", 64, double_quant="int8")
