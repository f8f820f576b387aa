"""The options that choose a format."""

from typing import Annotated, NamedTuple

from typer import Option

from jaxint4.core.formats.format import Activations, DoubleQuant, Format, GridName

_INT8_HEAD = Format("int8", 64, symmetric=True)
_ROTATION = 64  # the group size with which activations are quantized


class FormatOptions(NamedTuple):
    grid: Annotated[
        GridName | None, Option(help="The number format; int4 if the layout allows.")
    ] = None
    group_size: Annotated[
        int | None, Option(help="Inputs that share a scale; -1 for all; 64 if the layout allows.")
    ] = None
    symmetric: Annotated[bool, Option("--symmetric", help="No zero points.")] = False
    double_quant: Annotated[DoubleQuant | None, Option(help="Store scales in 8 bits.")] = None
    activations: Annotated[
        Activations | None, Option(help="Round each layer's inputs: W4A8, or W4A4 for study.")
    ] = None
    rotate: Annotated[
        bool, Option("--rotate", help="Rotate weights: calibrates better; native layout only.")
    ] = False
    skip: Annotated[list[str] | None, Option(metavar="GLOB", help="Leave these float.")] = None
    int8_head: Annotated[
        bool, Option("--int8-head", help="Store the embedding and output head in 8 bits.")
    ] = False

    @property
    def format(self) -> Format:
        grid, size = self.grid or "int4", {None: 64, -1: None}.get(self.group_size, self.group_size)
        rotation = _ROTATION if self.rotate else None
        return Format(
            grid, size, self.symmetric, self.double_quant, None, self.activations, rotation
        )

    @property
    def head_format(self) -> Format | None:
        return _INT8_HEAD if self.int8_head else None
