"""PEFT's LoRA adapters: two factors for each module, and the name of the base."""

import collections
import json
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint4.checkpoints import dense
from jaxint4.checkpoints.bases import Base, find_by_name
from jaxint4.checkpoints.checks import check_finite
from jaxint4.checkpoints.files.shards import write_file
from jaxint4.checkpoints.files.source import Source
from jaxint4.checkpoints.files.tensors import FLOATS, Spec, Tensors, read_metadata
from jaxint4.checkpoints.foreign.settings import Settings
from jaxint4.core.arrays.lora import LoraArray, is_lora
from jaxint4.core.paths import list_names
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.core.trees.quantizing import dequantize
from jaxint4.models.decoder import Model
from jaxint4.models.files import RESCALED, parse_json
from jaxint4.models.names import EMBEDDING, HEAD, TABLES, is_linear, module_name, place_of

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE = "jaxint4-base"  # a subfolder, for a base that other tools can find nowhere else

_RECORD = "jaxint4_base"  # in the weights' header, since PEFT warns of unknown settings
_PREFIX = "base_model.model."
_KNOWN = """
    peft_type task_type base_model_name_or_path revision r lora_alpha lora_dropout use_rslora
    rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform layers_pattern
    bias init_lora_weights auto_mapping eva_config inference_mode megatron_core peft_version
    qalora_group_size runtime_config
""".split()  # noqa: SIM905
# Other initializations, such as PiSSA and LoftQ, change the base as the adapter loads.
_PLAIN_INITS = True, False, "gaussian", "eva", "orthogonal"


def is_adapter(source: Source) -> bool:
    return source.has(CONFIG)


def read_settings(source: Source) -> Settings:
    settings = Settings(source.json(CONFIG), CONFIG)
    settings.choice("peft_type", ["lora"])
    settings.choice("task_type", ["causal_lm"], "causal_lm")
    settings.choice("bias", ["none"], "none")
    settings.choice("init_lora_weights", _PLAIN_INITS, True)
    settings.refuse_others(_KNOWN)
    return settings


def recorded_base(source: Source) -> Base | None:
    """Returns the record of the base, which only adapters that we wrote have."""
    text = read_metadata(source, WEIGHTS).get(_RECORD)
    return None if text is None else Base.from_json(parse_json(text.encode(), WEIGHTS), source)


def find_base(source: Source, settings: Settings) -> Source:
    """Looks in the adapter's folder, and then for the base that its config names."""
    source.fetch([f"{BASE}/*"])
    if (source.folder / BASE).is_dir():
        return Source(source.folder / BASE)
    if (source.folder / "config.json").is_file() and any(source.folder.glob("model*.safetensors*")):
        return source
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (name and isinstance(name, str)):
        raise ValueError(
            f"{source} does not name its base. Give it as the model, with this adapter."
        )
    if not isinstance(revision, str | None):
        raise ValueError(f"{CONFIG} needs revision to be text, got {revision!r}.")
    known = recorded_base(source)
    return (
        known.find(source) if known and known.base == name else find_by_name(name, revision, source)
    )


def check_not_rescaled(source: Source, settings: Settings, base: Source, model: Model) -> None:
    """Refuses a base whose channels were rescaled, unless it is the one that the adapter names."""
    named = str(settings.get("base_model_name_or_path"))
    places = Path(named), source.folder.parent / named, source.folder, source.folder / BASE
    is_named = named == base.hub_id or base.folder.resolve() in map(Path.resolve, places)
    if model.files.json("config.json").get(RESCALED) and not is_named:
        raise ValueError(
            f"{source} was trained on {named}, and does not fit {base}, whose channels were "
            "rescaled by awq or smoothing. Use a base from another method, or train on this one. "
            f"If it was trained on this one, name it in the base_model_name_or_path of {CONFIG}."
        )


def read(source: Source, settings: Settings, model: Model) -> dict[str, LoraArray]:
    """Returns each adapted path's `LoraArray`, without its base."""
    weights = {x.names[0]: x.value for x in named_leaves(model.untied()) if x.value.ndim == 2}
    paths = [path for path in weights if _is_target(settings, path)]
    if not paths:
        raise ValueError(f"{CONFIG}'s target_modules match none of the model's layers.")
    ranks, wanted = {}, dict[str, Spec]()
    for path in paths:
        rank = ranks[path] = _module_settings(settings, path, "rank_pattern", "r").count("r", 8)
        rows, columns = weights[path].shape[:: -1 if path == HEAD else 1]
        first, second = _factor_names(path)
        wanted |= {first: ((rank, rows), FLOATS), second: ((columns, rank), FLOATS)}
    tensors = Tensors(source, WEIGHTS)
    copies = _copies_of_tables(tensors, weights)
    dense.check_tensors(tensors, source, wanted, unused=copies, config=CONFIG)

    dropout = settings.number("lora_dropout", 0)
    if not 0 <= dropout < 1:
        raise ValueError(f"{CONFIG} needs lora_dropout to be at least 0 and below 1.")
    adapters = {}
    for path, rank in ranks.items():
        down, up = (tensors[name].astype(np.float32) for name in _factor_names(path))
        a, b = map(jnp.asarray, (up, down) if path == HEAD else (down.T, up.T))
        for factor in (a, b):
            check_finite(f"The adapter of {path}", factor)
        alpha = _module_settings(settings, path, "alpha_pattern", "lora_alpha").number(
            "lora_alpha", 8
        )
        scale = alpha / (math.sqrt(rank) if settings.flag("use_rslora") else rank)
        adapters[path] = LoraArray(None, a, b, scale, dropout, a.dtype)  # type: ignore[arg-type]
    return adapters


def _factor_names(path: str) -> list[str]:
    form = "lora_embedding_{}" if path == EMBEDDING else "lora_{}.weight"
    return [f"{_PREFIX}{module_name(path)}.{form.format(letter)}" for letter in "AB"]


def _is_target(settings: Settings, path: str) -> bool:
    module = module_name(path)

    def among(key: str) -> bool:
        if isinstance(pattern := settings.get(key), str):
            is_all = pattern == "all-linear"
            return is_linear(module) if is_all else settings.matches(rf"(?:{pattern})\Z", module)
        return f".{module}".endswith(tuple(f".{name}" for name in settings.names(key)))

    if among("exclude_modules") or not among("target_modules"):
        return False
    layers, targets = settings.get("layers_to_transform", []), settings.get("target_modules")
    if layers == [] or isinstance(targets, str) or module in targets:
        return True
    indices = layers if isinstance(layers, list) else [layers]
    return path not in TABLES and str(place_of(path)[0]) in map(str, indices)


def _module_settings(settings: Settings, path: str, patterns_key: str, key: str) -> Settings:
    """The settings for one module: the first pattern that matches the end of its name wins."""
    module = module_name(path)
    for pattern, value in settings.part(patterns_key).values.items():
        if settings.matches(rf"(.*\.)?({pattern})$", module):
            return Settings({key: value}, f"{CONFIG}'s {patterns_key}")
    return settings


def _copies_of_tables(tensors: Tensors, weights: dict[str, Any]) -> set[str]:
    """PEFT saves a copy of an adapted embedding or head. It must equal the base's."""
    forms = "base_layer.weight", "weight"
    names = {f"{_PREFIX}{module_name(path)}.{form}": path for path in TABLES for form in forms}
    copies = {name for name in names if name in tensors}
    for name in copies:
        ours, theirs = np.asarray(dequantize(weights[names[name]])), tensors[name]
        if ours.shape != theirs.shape or not np.allclose(
            np.float32(ours), np.float32(theirs), rtol=2**-7, atol=1e-7
        ):
            raise ValueError(f"{name} replaces the base's own table, which is not supported.")
    return copies


def adapters_of(model: Model) -> dict[str, LoraArray]:
    adapters = {x.names[0]: x.value for x in named_leaves(model) if is_lora(x.value)}
    if not adapters:
        raise ValueError("The peft layout holds adapters, and this model has none.")
    if odd := [path for path in adapters if not path.endswith(("kernel", *TABLES))]:
        raise ValueError(f"PEFT cannot adapt {list_names(odd)}.")
    return adapters


def write(model: Model, folder: Path, base: Base) -> None:
    adapters, tensors = adapters_of(model), dict[str, np.ndarray]()
    for path, lora in adapters.items():
        a, b = (np.asarray(x).astype(lora.compute_dtype) for x in jax.device_get((lora.a, lora.b)))
        factors = (b, a) if path == HEAD else (a.T, b.T)
        tensors |= dict(zip(_factor_names(path), factors, strict=True))
    write_file(folder / WEIGHTS, tensors, {_RECORD: json.dumps(base.to_json())})

    ranks = {module_name(path): lora.rank for path, lora in adapters.items()}
    alphas = {
        module_name(path): _int_if_whole(lora.scale * lora.rank) for path, lora in adapters.items()
    }
    rank, alpha = (collections.Counter(x.values()).most_common(1)[0][0] for x in (ranks, alphas))
    short = collections.Counter(module.rpartition(".")[2] for module in ranks)
    in_every_layer = set(short.values()) == {len(model.layers)}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.base,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": max(lora.dropout for lora in adapters.values()),
        "bias": "none",
        "inference_mode": True,
        "target_modules": list(short if in_every_layer else ranks),
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
    }
    (folder / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
    # With a config.json, transformers would look for the base's weights here.
    model.files.without("config.json").write(folder)


def _int_if_whole(number: float) -> float:
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number
