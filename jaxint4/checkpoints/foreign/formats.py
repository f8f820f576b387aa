"""Choosing a format that a layout and its servers accept, before any weight is rounded."""

import contextlib
import math
import statistics
from collections.abc import Collection
from typing import Any

from jaxint4.checkpoints.foreign import bitsandbytes, packed
from jaxint4.checkpoints.stacks import split_shapes
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.formats.format import INT4, Format
from jaxint4.core.paths import Patterns, select
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.models.config import Config
from jaxint4.models.decoder import Model, weight_shapes
from jaxint4.models.names import TABLES, is_stack


def format_for(
    layout: str,
    config: Config,
    fmt: Format,
    *,
    skip: Patterns = (),
    insist: Collection[str] = (),
) -> Format:
    """Returns the format nearest to `fmt` that the layout holds for this model and vLLM serves.

    Args:
        skip: Globs for the layers that will stay float.
        insist: Fields of the format that the user chose. Having to change one is an error.
    """
    if layout not in packed.LAYOUTS:
        return fmt
    if fmt != fmt.plain:
        raise ValueError(f"The {layout} layout holds neither a rotation nor rounded activations.")
    shapes = weight_shapes(config)
    skipped = select(dict.fromkeys([*shapes, *TABLES]), skip)
    if obstacle := packed.why_no_experts(layout, config):
        raise ValueError(f"The {layout} layout cannot hold this model: {obstacle}.")
    if stacks := sorted(filter(is_stack, skipped)):
        raise ValueError(f"The {layout} layout needs every expert quantized, so {stacks[0]} too.")
    shapes, module_name = split_shapes(shapes), config.names.module
    kernels = [path for path in shapes if path.endswith("kernel")]
    bits = {module_name(path): 16 if path in skipped else 4 for path in kernels}
    if cautions := packed.fusion_cautions(layout, bits):
        raise ValueError(f"{cautions[0]}: skip both or neither.")
    layers = {module_name(path): shapes[path] for path in kernels if path not in skipped}
    target = packed.LAYOUTS[layout]
    for axis, side, instead in (1, "outputs", "compressed-tensors"), (0, "inputs", "native"):
        multiple = target.multiples[axis]
        if odd := [module for module, shape in layers.items() if shape[axis] % multiple]:
            raise ValueError(
                f"The {layout} layout needs a multiple of {multiple} {side}, and {odd[0]} has "
                f"{layers[odd[0]][axis]}. Skip it, or choose the {instead} layout."
            )

    grid: Any = fmt.grid if fmt.grid in target.grids else target.grids[0]
    common = math.gcd(*(inputs for inputs, _ in layers.values()))
    sizes = [size for size in target.group_sizes if size is None or common % size == 0]
    smaller = (size for size in sizes if size and size <= (fmt.group_size or size))
    size = fmt.group_size if fmt.group_size in sizes else next(smaller, sizes[-1])
    if target.levels:
        fitted = Format(grid, size, table=target.levels[grid])
    else:
        needs_symmetry = config.has_experts and layout == "compressed-tensors"
        fitted = Format(
            grid, size, fmt.symmetric or grid not in target.asymmetric or needs_symmetry
        )
    accepted = {"grid": target.grids, "group_size": [size or -1 for size in sizes]}
    for field in insist:
        if (taken := getattr(fitted, field)) != (value := getattr(fmt, field)):
            choices = " or ".join(map(str, accepted.get(field, [taken])))
            raise ValueError(
                f"For this model, the {layout} layout and its servers need {field} to be "
                f"{choices}, not {-1 if value is None else value}."
            )
    return fitted


def format_for_merge(layout: str, base: Model) -> Format | None:
    """Returns the format to merge into, or None if the layout and its servers take the base's."""
    if layout not in packed.LAYOUTS:
        return None
    with contextlib.suppress(ValueError):
        if not packed.plan(base, layout).cautions:
            return None
    if is_quantized(base.embed_tokens) or is_quantized(base.head):
        raise ValueError(
            f"The {layout} layout needs a float embedding and head. The base's are not."
        )
    kernels = {x.names[0]: x.value for x in named_leaves(base) if x.names[0].endswith("kernel")}
    if smoothed := [p for p, w in kernels.items() if is_quantized(w) and w.smoothing is not None]:
        raise ValueError(f"The {layout} layout cannot hold the smoothing of {smoothed[0]}.")
    formats = [kernel.format.plain for kernel in kernels.values() if is_quantized(kernel)]
    floats = [path for path, kernel in kernels.items() if formats and not is_quantized(kernel)]
    return format_for(layout, base.config, statistics.mode(formats or [INT4]), skip=floats)


def fixes_scales(layout: str, base: Model) -> bool:
    """Whether a merge must keep the scales, since the layout needs adjacent groups to share one."""
    formats = [leaf.value.format for leaf in named_leaves(base) if is_quantized(leaf.value)]
    block = bitsandbytes.BLOCKS[-1]
    return layout == "bitsandbytes" and any((f.group_size or block) < block for f in formats)
