"""Overshooting an update that is too small for the grid.

Under a tiny update, the nearest outputs that the grid can give are mostly the base's own. The
solver then makes only a share of the change, and keeps that share of the gain. Solving for a
multiple of the update brings the share to 1, with the least noise that can do so.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxint4.core.arrays.lora import is_lora
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.trees.leaves import map_weights

_NEAR_ENOUGH = 0.04
_MOST_TRIES, _MOST_GROWTH = 5, 4.0


def with_overshoot(tree: Any, solve: Callable[[Any], Any], share_of: Callable[[Any], float]) -> Any:
    """Returns `solve` of the tree, or of one with larger updates if that falls short.

    Args:
        share_of: How much of the adapters' change a merged tree makes. NaN if they make none, or
            if its noise does more harm than dropping them would.
    """
    best = solve(tree)
    multiple, share = 1.0, share_of(best)
    if not share < 1 - _NEAR_ENOUGH:
        return best
    # The share grows as a power of the multiple: the first near 1, and a higher one further down.
    miss, power, too_far = 1 - share, 2.5 - 1.5 * max(share, 0), math.inf
    for _ in range(_MOST_TRIES - 1):
        growth = min(max(share, 1e-6) ** (-1 / power), _MOST_GROWTH, (too_far / multiple) ** 0.5)
        merged = solve(_enlarged(tree, multiple * growth))
        if math.isnan(found := share_of(merged)):
            too_far = multiple * growth
            continue
        if abs(1 - found) < miss:
            best, miss = merged, abs(1 - found)
        if miss <= _NEAR_ENOUGH or (found - share) * (growth - 1) < 0:  # or noise has taken over
            break
        if min(found, share) > 0:
            power = float(np.clip(math.log(found / share) / math.log(growth), 1, 4))
        multiple, share = multiple * growth, found
    return best


def _enlarged(tree: Any, multiple: float) -> Any:
    def enlarge(_: str, weight: Any) -> Any:
        is_rounded = is_lora(weight) and is_quantized(weight.base)
        return dataclasses.replace(weight, b=multiple * weight.b) if is_rounded else weight

    return map_weights(enlarge, tree)
