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
from jaxint4.checkpoints.foreign.peft_factors import (
    PREFIX,
    factor_names,
    from_stored,
    is_parameter,
    target_name,
    to_stored,
)
from jaxint4.checkpoints.foreign.settings import Settings
from jaxint4.core.arrays.lora import LoraArray, is_lora
from jaxint4.core.paths import list_names
from jaxint4.core.trees.leaves import named_leaves
from jaxint4.core.trees.quantizing import dequantize
from jaxint4.models.decoder import Model
from jaxint4.models.files import RESCALED, parse_json
from jaxint4.models.names import TABLES, Names, is_linear, place_of

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE = "jaxint4-base"  # a subfolder, for a base that other tools can find nowhere else

_RECORD = "jaxint4_base"  # in the weights' header, since PEFT warns of unknown settings
_KNOWN = """
    peft_type task_type base_model_name_or_path revision r lora_alpha lora_dropout use_rslora
    rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform layers_pattern
    bias init_lora_weights auto_mapping eva_config inference_mode megatron_core peft_version
    qalora_group_size runtime_config target_parameters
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
    tensors = Tensors(source, WEIGHTS)
    names = dense.text_model_of(tensors, model.config.names, source, PREFIX)
    leaves = named_leaves(model.untied())
    weights = {x.names[0]: x.value for x in leaves if _is_adaptable(x.names[0], x.value)}
    paths = [path for path in weights if _is_target(settings, path, names)]
    if not paths:
        raise ValueError(f"{CONFIG}'s target_modules match none of the model's layers.")
    ranks, wanted = {}, dict[str, Spec]()
    for path in paths:
        own = _module_settings(settings, target_name(path, names), "rank_pattern", "r")
        ranks[path], (*stack, rows, columns) = own.count("r", 8), weights[path].shape
        shapes = (*stack, rows, ranks[path]), (*stack, ranks[path], columns)
        stored = to_stored(path, *(np.empty(shape, bool) for shape in shapes))
        specs = ((factor.shape, FLOATS) for factor in stored)
        wanted |= dict(zip(factor_names(path, names, paths), specs, strict=True))
    copies = _copies_of_tables(tensors, weights, names)
    dense.check_tensors(tensors, source, wanted, unused=copies, config=CONFIG)

    dropout = settings.number("lora_dropout", 0)
    if not 0 <= dropout < 1:
        raise ValueError(f"{CONFIG} needs lora_dropout to be at least 0 and below 1.")
    adapters = {}
    for path, rank in ranks.items():
        down, up = (tensors[name].astype(np.float32) for name in factor_names(path, names, paths))
        a, b = map(jnp.asarray, from_stored(path, down, up, rank))
        for factor in (a, b):
            check_finite(f"The adapter of {path}", factor)
        own = _module_settings(settings, target_name(path, names), "alpha_pattern", "lora_alpha")
        scale = own.number("lora_alpha", 8) / (
            math.sqrt(rank) if settings.flag("use_rslora") else rank
        )
        adapters[path] = LoraArray(None, a, b, scale, dropout, a.dtype)  # type: ignore[arg-type]
    return adapters


def _is_adaptable(path: str, weight: Any) -> bool:
    return path.endswith("kernel") or (weight.ndim == 2 and not path.endswith("bias"))


def _is_target(settings: Settings, path: str, names: Names) -> bool:
    module = target_name(path, names)

    def among(key: str) -> bool:
        if isinstance(pattern := settings.get(key), str):
            is_all = pattern == "all-linear"
            return is_linear(module) if is_all else settings.matches(rf"(?:{pattern})\Z", module)
        return f".{module}".endswith(tuple(f".{name}" for name in settings.names(key)))

    if is_parameter(path, names):
        return among("target_parameters")
    if among("exclude_modules") or not among("target_modules"):
        return False
    layers, targets = settings.get("layers_to_transform", []), settings.get("target_modules")
    if layers == [] or isinstance(targets, str) or module in targets:
        return True
    indices = layers if isinstance(layers, list) else [layers]
    return path.startswith("layers/") and str(place_of(path)[0]) in map(str, indices)


def _module_settings(settings: Settings, module: str, patterns_key: str, key: str) -> Settings:
    """The settings for one module: the first pattern that matches the end of its name wins."""
    for pattern, value in settings.part(patterns_key).values.items():
        if settings.matches(rf"(.*\.)?({pattern})$", module):
            return Settings({key: value}, f"{CONFIG}'s {patterns_key}")
    return settings


def _copies_of_tables(tensors: Tensors, weights: dict[str, Any], names: Names) -> set[str]:
    """PEFT saves a copy of an adapted embedding or head. It must equal the base's."""
    forms, tables = ("base_layer.weight", "weight"), weights.keys() & TABLES
    paths = {f"{PREFIX}{names.module(path)}.{form}": path for path in tables for form in forms}
    copies = {name for name in paths if name in tensors}
    for name in copies:
        ours, theirs = np.asarray(dequantize(weights[paths[name]])), tensors[name]
        if ours.shape != theirs.shape or not np.allclose(
            np.float32(ours), np.float32(theirs), rtol=2**-7, atol=1e-7
        ):
            raise ValueError(f"{name} replaces the base's own table, which is not supported.")
    return copies


def adapters_of(model: Model) -> dict[str, LoraArray]:
    adapters = {x.names[0]: x.value for x in named_leaves(model) if is_lora(x.value)}
    if not adapters:
        raise ValueError("The peft layout holds adapters, and this model has none.")
    if odd := [path for path, lora in adapters.items() if not _is_adaptable(path, lora)]:
        raise ValueError(f"PEFT cannot adapt {list_names(odd)}.")
    return adapters


def write(model: Model, folder: Path, base: Base) -> None:
    adapters, tensors, names = adapters_of(model), dict[str, np.ndarray](), model.config.names
    for path, lora in adapters.items():
        a, b = (np.asarray(x).astype(lora.compute_dtype) for x in jax.device_get((lora.a, lora.b)))
        tensors |= dict(
            zip(factor_names(path, names, adapters), to_stored(path, a, b), strict=True)
        )
    write_file(folder / WEIGHTS, tensors, {_RECORD: json.dumps(base.to_json())})

    targets = {target_name(path, names): lora for path, lora in adapters.items()}
    parameters = [target_name(path, names) for path in adapters if is_parameter(path, names)]
    ranks = {name: lora.rank for name, lora in targets.items()}
    alphas = {name: _int_if_whole(lora.scale * lora.rank) for name, lora in targets.items()}
    rank, alpha = (collections.Counter(x.values()).most_common(1)[0][0] for x in (ranks, alphas))
    modules = [name for name in targets if name not in parameters]
    short = collections.Counter(module.rpartition(".")[2] for module in modules)
    # PEFT would take a short name such as "up_proj" for the experts too.
    in_every_layer = set(short.values()) == {len(model.layers)} and not model.config.has_experts
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.base,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0 if parameters else max(lora.dropout for lora in adapters.values()),
        "bias": "none",
        "inference_mode": True,
        "target_modules": list(short if in_every_layer else modules),
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
    } | ({"target_parameters": parameters} if parameters else {})
    (folder / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
    # With a config.json, transformers would look for the base's weights here.
    model.files.without("config.json").write(folder)


def _int_if_whole(number: float) -> float:
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number
