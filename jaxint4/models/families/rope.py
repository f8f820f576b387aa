"""Reading the settings of the rotary embedding, in each of transformers' spellings."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxint4.models.families.settings import LAYER_TYPES, Settings
from jaxint4.ops.attention.rope import Rope

_ORIGINAL = "original_max_position_embeddings"
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "high_freq_factor", "low_freq_factor", _ORIGINAL),
    "yarn": (
        *("factor", _ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "truncate"),
        *("mscale", "mscale_all_dim", "max_position_embeddings"),
    ),
    "longrope": ("factor", _ORIGINAL, "attention_factor", "short_factor", "long_factor"),
    "proportional": ("factor",),
}
_SHARED_KEYS = "rope_theta", "rope_type", "type", "partial_rotary_factor"


def parameters(settings: Settings, window: int | None = None) -> Settings:
    """Returns those of the layers with this window, with the kind of RoPE as "rope_type"."""
    given, scaling = settings.get("rope_parameters") or {}, settings.get("rope_scaling") or {}
    if not (isinstance(given, dict) and isinstance(scaling, dict)):
        raise ValueError("rope_parameters and rope_scaling in config.json must be objects.")
    if given.keys() & LAYER_TYPES:
        given = given.get(LAYER_TYPES[window is not None]) or {}
    own = Settings({"rope_theta": settings["rope_theta"]} | given | scaling)
    own["rope_type"] = kind = str(own.get("rope_type", own.get("type", "default")))
    if kind not in _KEYS:
        raise ValueError(f"The rope type {kind!r} is not one of {', '.join(_KEYS)}.")
    if kind in ("yarn", "longrope"):
        longest = settings.count("max_position_embeddings")
        own[_ORIGINAL] = settings.count(_ORIGINAL, own.count(_ORIGINAL, longest))
        own["factor"] = own.number("factor", longest / own[_ORIGINAL])
    return own


def context(settings: Settings) -> int:
    """Those who add YaRN to a config often leave its `max_position_embeddings` as it was."""
    own, stated = parameters(settings), settings.count("max_position_embeddings")
    return (
        max(stated, int(own["factor"] * own[_ORIGINAL])) if own["rope_type"] == "yarn" else stated
    )


def read(
    settings: Settings, head_dim: int, window: int | None = None, also: tuple[str, ...] = ()
) -> Rope:
    """`also` has the keys that only some families take, such as "partial_rotary_factor"."""
    own = parameters(settings, window)
    kind, theta = own["rope_type"], own.number("rope_theta")
    if extra := own.keys() - {*_SHARED_KEYS, *_KEYS[kind], *also}:
        raise ValueError(f"The rope type {kind!r} does not take {', '.join(sorted(extra))}.")
    share = own.number("partial_rotary_factor", settings.number("partial_rotary_factor", 1))
    if kind == "proportional":  # the series spans the head, and its slow end stands still
        is_turning = np.arange(head_dim // 2) < int(share * head_dim // 2)
        return Rope(theta, _floats(np.where(is_turning, own.number("factor", 1), np.inf)))
    if share != 1 and "partial_rotary_factor" not in also:
        raise ValueError("config.json sets partial_rotary_factor, which this family does not have.")
    if (width := int(head_dim * share)) % 2 or not 0 < width <= head_dim:
        raise ValueError(f"partial_rotary_factor must leave an even part of a head; got {width}.")

    rope = Rope(theta, width=None if width == head_dim else width)
    scaled = {"llama3": _llama3, "yarn": _yarn, "longrope": _longrope}.get(kind)
    if scaled:
        return dataclasses.replace(rope, **scaled(own, width))
    return dataclasses.replace(rope, factor=own.number("factor") if kind == "linear" else 1.0)


def yarn_gain(factor: float, slope: float = 1.0) -> float:
    return 1 + 0.1 * slope * math.log(max(factor, 1))


def _llama3(own: Settings, _: int) -> dict[str, Any]:
    factor, high, low, original = map(own.number, _KEYS["llama3"])
    if high <= low:
        raise ValueError("config.json needs high_freq_factor to be above low_freq_factor.")
    return {"factor": factor, "band": (original / high, original / low)}


def _yarn(own: Settings, width: int) -> dict[str, Any]:
    """Pairs that turn often in the original context are kept, and slow ones are stretched."""

    def pair_with(turns: float) -> float:
        radians_per_token = 2 * math.pi * turns / own[_ORIGINAL]
        return -width / 2 * math.log(radians_per_token, own["rope_theta"])

    first, last = pair_with(own.number("beta_fast", 32)), pair_with(own.number("beta_slow", 1))
    if own.get("truncate") is None or own.flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last, factor = max(first, 0), min(last, width - 1), own["factor"]
    stretched = np.clip((np.arange(width // 2) - first) / (last - first or 1e-3), 0, 1)
    gain = yarn_gain(factor)
    if own.get("mscale") and own.get("mscale_all_dim"):
        gain = yarn_gain(factor, own.number("mscale")) / yarn_gain(
            factor, own.number("mscale_all_dim")
        )
    factors = 1 / (1 - stretched + stretched / factor)
    return {"factor": _floats(factors), "gain": own.number("attention_factor", gain)}


def _longrope(own: Settings, width: int) -> dict[str, Any]:
    def factors(key: str) -> tuple[float, ...]:
        if not isinstance(listed := own.get(key), list) or len(listed) != width // 2:
            raise ValueError(f"config.json needs {key} to list {width // 2} numbers.")
        return tuple(Settings({key: value}).number(key) for value in listed)

    gain = math.sqrt(1 + math.log(max(own["factor"], 1), max(own[_ORIGINAL], 2)))
    return {
        "factor": factors("short_factor"),
        "long": (own[_ORIGINAL], factors("long_factor")),
        "gain": own.number("attention_factor", gain),
    }


def _floats(array: np.ndarray) -> tuple[float, ...]:
    return tuple(array.tolist())
