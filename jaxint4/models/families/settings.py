"""Checked values from `config.json`, as transformers 4 and 5 write it."""

from collections.abc import Callable
from typing import Any

from jaxint4.ops.attention.rope import Rope

MOST_LAYERS = 1024
_LAYER_TYPES = ("full_attention", "sliding_attention")
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "high_freq_factor", "low_freq_factor", "original_max_position_embeddings"),
}


class Settings(dict[str, Any]):
    def count(self, key: str, default: int | None = None) -> int:
        value = default if self.get(key) is None else self[key]
        if type(value) is not int or not 0 < value < 2**63:
            raise _needs(key, "a positive integer below 2**63", value)
        return value

    def number(self, key: str) -> float:
        value: Any = self.get(key)
        if type(value) not in (int, float) or not 0 < value < 1e300:
            raise _needs(key, "a positive number below 1e300", value)
        return float(value)

    def flag(self, key: str) -> bool:
        if (value := self.get(key)) not in (None, True, False):
            raise _needs(key, "true or false", value)
        return bool(value)

    def per_layer(
        self, key: str, values: tuple[Any, Any], usual: Callable[[int], Any]
    ) -> list[bool]:
        """For each layer, whether a list has the second of two values. `usual` is the default."""
        if (layers := self.count("num_hidden_layers")) > MOST_LAYERS:
            raise _needs("num_hidden_layers", f"within the limit of {MOST_LAYERS}", layers)
        if (listed := self.get(key)) is None:
            return [bool(usual(layer)) for layer in range(layers)]
        is_whole = isinstance(listed, list) and len(listed) == layers
        if not is_whole or any(value not in values for value in listed):
            raise ValueError(f"{key} must list one of {values} for each of {layers} layers.")
        return [value == values[1] for value in listed]

    def windows(self, slides: Callable[[int], Any] | None = None) -> list[int | None]:
        """Each layer's sliding window. Without `slides`, the family has none."""
        sliding = self.per_layer("layer_types", _LAYER_TYPES, slides or (lambda _: False))
        if not slides and (any(sliding) or self.get("sliding_window") is not None):
            raise ValueError(
                "config.json sets sliding_window or sliding layer_types, which a "
                f"{self['model_type']} model cannot have."
            )
        return [self.count("sliding_window") if one else None for one in sliding]

    def rope(self, window: int | None) -> Rope:
        given, scaling = self.get("rope_parameters") or {}, self.get("rope_scaling") or {}
        if not (isinstance(given, dict) and isinstance(scaling, dict)):
            raise ValueError("rope_parameters and rope_scaling in config.json must be objects.")
        if given.keys() & _LAYER_TYPES:
            given = given.get(_LAYER_TYPES[window is not None]) or {}
        rope = Settings({"rope_theta": self["rope_theta"]} | given | scaling)
        kind = str(rope.get("rope_type", rope.get("type", "default")))
        if kind not in _ROPE_KEYS:
            raise ValueError(f"The rope type {kind!r} is not one of {', '.join(_ROPE_KEYS)}.")
        if rope.pop("partial_rotary_factor", None) not in (None, 1):
            raise ValueError("config.json sets partial_rotary_factor, which is not supported.")
        if extra := rope.keys() - {"rope_theta", "rope_type", "type", *_ROPE_KEYS[kind]}:
            raise ValueError(f"The rope type {kind!r} does not take {', '.join(sorted(extra))}.")

        theta, *values = map(rope.number, ("rope_theta", *_ROPE_KEYS[kind]))
        if kind != "llama3":
            return Rope(theta, values[0] if values else 1.0)
        factor, high, low, original = values
        if high <= low:
            raise ValueError("config.json needs high_freq_factor to be above low_freq_factor.")
        return Rope(theta, factor, (original / high, original / low))


def _needs(key: str, what: str, value: Any) -> ValueError:
    return ValueError(f"config.json needs {key} to be {what}, got {value!r}.")
