"""The options that choose a format."""

from typing import Annotated

from typer import Option

from jaxint4.core import format as formats
from jaxint4.core.format import Format

INT8_HEAD = Format("int8", 64, symmetric=True)

Grid = Annotated[formats.Grid | None, Option(help="The levels; int4 if the layout allows.")]
GroupSize = Annotated[
    int | None, Option(help="Inputs that share a scale; -1 for all; 64 if the layout allows.")
]
Symmetric = Annotated[bool, Option("--symmetric", help="No zero points.")]
DoubleQuant = Annotated[formats.DoubleQuant | None, Option(help="Store scales in 8 bits.")]
Skip = Annotated[list[str] | None, Option(metavar="GLOB", help="Leave these float.")]
Int8Head = Annotated[
    bool, Option("--int8-head", help="Store the embedding and output head in 8 bits.")
]


def chosen_format(
    grid: formats.Grid | None,
    group_size: int | None,
    symmetric: bool,
    double_quant: formats.DoubleQuant | None,
) -> Format:
    size = {None: 64, -1: None}.get(group_size, group_size)
    return Format(grid or "int4", size, symmetric, double_quant)
