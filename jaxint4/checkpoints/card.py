"""The model card: what a checkpoint was made from, how, and how much it lost."""

import collections
import dataclasses
import json
import os
import re
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxint4.checkpoints.files.source import HUB_ID, MOST_SETTINGS_BYTES
from jaxint4.core.arrays.lora import base_of, is_lora
from jaxint4.core.arrays.quantized import is_quantized
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.models.decoder import Model
from jaxint4.models.files import parse_json
from jaxint4.models.names import TABLES

NAMES = "README.md", "jaxint4-card.md"  # the second is used if the user wrote the first
SMOOTHED = ", smoothed"  # after a method's name
_RECORD = "jaxint4: "
_SEAL = "<!-- jaxint4 replaces this card only while it is unedited: {:08x} -->\n"


@dataclasses.dataclass(frozen=True)
class Card:
    """Facts for a model card that cannot be read from the weights.

    Attributes:
        base: The hub id or folder that the model came from. Of a folder, only its name is shown.
        method: The quantization method.
        quality: Measured figures by name, such as `{"perplexity on wiki.txt": 14.2}`.
    """

    base: str | None = None
    method: str | None = None
    quality: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.base, os.PathLike):
            object.__setattr__(self, "base", os.fspath(self.base))
        if not all(isinstance(text, str | None) for text in (self.base, self.method)):
            raise TypeError(
                f"A card's base and method are text; got {self.base!r}, {self.method!r}."
            )
        if not isinstance(self.quality, Mapping) or not all(
            isinstance(name, str) and hasattr(x, "__float__") for name, x in self.quality.items()
        ):
            raise TypeError(f"A card's quality maps names to numbers; got {self.quality!r}.")

    @property
    def is_rescaled(self) -> bool:
        """Whether the method rescaled channels between neighbouring layers, as AWQ does."""
        return self.method == "awq" or (self.method or "").endswith(SMOOTHED)


def render(card: Card, model: Model, layout: str, notes: Sequence[str] = ()) -> str:
    is_hub_id = bool(card.base and HUB_ID.fullmatch(card.base) and not Path(card.base).exists())
    base = card.base if is_hub_id or not card.base else Path(card.base).absolute().name
    quality = {name: float(value) for name, value in card.quality.items()}
    formats = collections.Counter(
        _describe(leaf.value)
        for leaf in named_leaves(model.layers)
        if leaf.names[0].endswith(("kernel", *TABLES))
    )
    library = {"native": "jaxint4", "peft": "peft"}.get(layout, "transformers")
    lines = [
        "---",
        f"library_name: {library}",
        *([f"base_model: {json.dumps(base)}"] if is_hub_id else []),
        f"tags: [jaxint4, {layout}]",
        _RECORD + json.dumps({"base": base, "method": card.method, "quality": quality}),
        "---\n",
        f"# {_escape(base or model.config.family)}, {layout} layout\n",
        f"- Base: {_escape(base or 'not recorded')}",
        f"- Format: {'; '.join(f'{name} in {count} layers' for name, count in formats.items())}",
        f"- Method: {_escape(card.method or 'not recorded')}",
        *(f"- {note}." for note in notes),
        "\n## Quality\n",
        *(f"- {_escape(name)}: {value:.4g}" for name, value in quality.items()),
        *([] if quality else ["Not measured. `jaxint4 evaluate` does so."]),
    ]
    text = "\n".join(lines) + "\n\n"
    return text + _SEAL.format(zlib.crc32(text.encode()))


def write(text: str, staging: Path, folder: Path) -> None:
    """Writes the card to `staging`, under the first name that is free in `folder`."""
    for name in NAMES:
        if is_ours(folder / name) or not ((folder / name).exists() or (folder / name).is_symlink()):
            (staging / name).write_bytes(text.encode())
            return
    warnings.warn(f"No model card is written, since {' and '.join(NAMES)} are yours.", stacklevel=3)


def read(folder: Path) -> Card | None:
    """Returns what a card that we wrote records."""
    for path in filter(is_ours, (folder / name for name in NAMES)):
        for line in path.read_text("utf-8").splitlines():
            if line.startswith(_RECORD):
                return Card(**parse_json(line.removeprefix(_RECORD).encode(), path))
    return None


def is_ours(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > MOST_SETTINGS_BYTES:
        return False
    data, length = path.read_bytes(), len(_SEAL.format(0))
    return data[-length:] == _SEAL.format(zlib.crc32(data[:-length])).encode()


def _describe(weight: Any) -> str:
    base = base_of(weight)
    name = str(base.format if is_quantized(base) else base.dtype)
    return f"{name}, with a rank {weight.rank} adapter" if is_lora(weight) else name


def _escape(text: str) -> str:
    """Escapes Markdown and HTML."""
    return re.sub(r"[\\`*_\[\]<>&|~]", r"\\\g<0>", " ".join(text.split()))
