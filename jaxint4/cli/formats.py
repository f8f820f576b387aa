"""The options that choose a format."""

from typing import Annotated

from typer import Option

from jaxint4.core.formats import format as formats
from jaxint4.core.formats.format import Format

INT8_HEAD = Format("int8", 64, symmetric=True)
ROTATION = 64  # as many inputs as share a scale when they are rounded

Grid = Annotated[formats.Grid | None, Option(help="The levels; int4 if the layout allows.")]
GroupSize = Annotated[
    int | None, Option(help="Inputs that share a scale; -1 for all; 64 if the layout allows.")
]
Symmetric = Annotated[bool, Option("--symmetric", help="No zero points.")]
DoubleQuant = Annotated[formats.DoubleQuant | None, Option(help="Store scales in 8 bits.")]
Activations = Annotated[
    formats.Activations | None, Option(help="Round each layer's inputs: W4A8, or W4A4 for study.")
]
Rotate = Annotated[
    bool, Option("--rotate", help="Store weights rotated: calibrates better; native layout only.")
]
Skip = Annotated[list[str] | None, Option(metavar="GLOB", help="Leave these float.")]
Int8Head = Annotated[
    bool, Option("--int8-head", help="Store the embedding and output head in 8 bits.")
]


def chosen_format(
    grid: formats.Grid | None,
    group_size: int | None,
    symmetric: bool,
    double_quant: formats.DoubleQuant | None,
    activations: formats.Activations | None = None,
    rotate: bool = False,
) -> Format:
    size = {None: 64, -1: None}.get(group_size, group_size)
    rotation = ROTATION if rotate else None
    return Format(grid or "int4", size, symmetric, double_quant, None, activations, rotation)
