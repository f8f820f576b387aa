"""Checked values from `config.json`, as transformers 4 and 5 write it."""

from collections.abc import Callable
from typing import Any

MOST_LAYERS = 1024
LAYER_TYPES = ("full_attention", "sliding_attention")


class Settings(dict[str, Any]):
    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = default if self.get(key) is None else self[key]
        if type(value) is not int or not least <= value < 2**63:
            raise _needs(
                key, f"a {'positive' if least else 'non-negative'} integer below 2**63", value
            )
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = default if self.get(key) is None else self[key]
        if type(value) not in (int, float) or not 0 < value < 1e300:
            raise _needs(key, "a positive number below 1e300", value)
        return float(value)

    def layers_in(self, key: str) -> list[int] | None:
        listed = self.get(key)
        if not (listed is None or (isinstance(listed, list) and {*map(type, listed)} <= {int})):
            raise _needs(key, "a list of layers' numbers", listed)
        return listed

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
        sliding = self.per_layer("layer_types", LAYER_TYPES, slides or (lambda _: False))
        if not slides and (any(sliding) or self.get("sliding_window") is not None):
            raise ValueError(
                "config.json sets sliding_window or sliding layer_types, which a "
                f"{self['model_type']} model cannot have."
            )
        return [self.count("sliding_window") if one else None for one in sliding]


def _needs(key: str, what: str, value: Any) -> ValueError:
    return ValueError(f"config.json needs {key} to be {what}, got {value!r}.")
