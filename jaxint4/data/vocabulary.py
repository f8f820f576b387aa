"""Loads `tokenizer.json` and applies the settings files beside it, as transformers 5 does."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import tokenizers

from jaxint4.models.files import TEMPLATES, Files

MOST_TOKENS = 10_000_000
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_NAMED = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# For these families, transformers ignores the class that tokenizer_config.json names.
_OWN_CLASS = "mistral", "qwen2"


def load(files: Files) -> Any:
    """Returns the library's tokenizer, with every token that the files declare."""
    if (text := files.text("tokenizer.json")) is None:
        raise FileNotFoundError("There is no tokenizer.json beside the model.")
    settings = _settings(files)
    tokens = list(_declared_tokens(files, settings))
    with explained():
        _check_ids(text)
        if _is_llama_tokenizer(files, settings, text):
            text = _with_llama_steps(text, settings)
        described = tokenizers.Tokenizer.from_str(text)
        # A token that is there already keeps its id, and a new one takes the next.
        described.add_tokens([tokenizers.AddedToken(**token) for token in tokens])
    return described


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # version 0.23 raises no narrower type
        raise ValueError(f"tokenizer.json cannot be read: {error}") from error


def special_tokens(files: Files) -> dict[str, str]:
    """By names such as `eos_token`, how each is spelled."""
    return {name: _token(name, token)["content"] for name, token in _named(_settings(files))}


def chat_templates(files: Files) -> dict[str, str]:
    """By name: "default", and any others such as "tool_use". Template files override the config."""
    names = {"chat_template.jinja": "default"} | {
        name: name.removeprefix(f"{TEMPLATES}/").removesuffix(".jinja")
        for name in files.names
        if name.startswith(f"{TEMPLATES}/")
    }
    found = {name: text for file, name in names.items() if (text := files.text(file))}
    if "default" in found:
        return found
    match files.json("tokenizer_config.json").get("chat_template"):
        case str() | None as template:
            return found | ({"default": template} if template else {})
        case list(entries) if all(
            isinstance(entry, dict) and isinstance(entry.get("template"), str) for entry in entries
        ):
            return {str(entry.get("name")): entry["template"] for entry in entries} | found
    raise ValueError(
        "tokenizer_config.json needs chat_template to be text, or a list of named templates."
    )


def _settings(files: Files) -> dict[str, Any]:
    """The older special_tokens_map.json overrules only a config that lists no added tokens."""
    config, older = files.json("tokenizer_config.json"), files.json("special_tokens_map.json")
    return older | config if "added_tokens_decoder" in config else config | older


def _named(settings: dict[str, Any]) -> list[tuple[str, Any]]:
    extra = settings.get("extra_special_tokens")
    named = dict.fromkeys(_NAMED) | settings | (extra if isinstance(extra, dict) else {})
    return [(k, x) for k, x in named.items() if k.endswith("_token") and isinstance(x, str | dict)]


def _declared_tokens(files: Files, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the arguments of an `AddedToken` for each, in the order that gives them their ids."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    listed = [("an extra token", token) for token in (extra if isinstance(extra, list) else ())]
    special = {x["content"]: x for x in (_token(*pair) for pair in _named(settings) + listed)}
    table = settings.get("added_tokens_decoder")
    if not isinstance(table, dict | None):
        raise ValueError("tokenizer_config.json needs added_tokens_decoder to be an object.")
    in_file = _added_tokens(files.text("tokenizer.json") or "")
    if table is None:
        ids = files.json("added_tokens.json")
        table = {at: {"content": text} for text, at in ids.items() if text not in in_file}
        table = {at: x | {"special": x["content"] in special} for at, x in table.items()}
    named = {_token(*pair)["content"] for pair in _named(settings)}
    for _, entry in sorted(table.items(), key=lambda item: str(item[0]).zfill(20)):
        token = _token("an added token", entry)
        special.pop(token["content"], None)
        yield token | ({"special": True} if token["content"] in named else {})
    yield from (x | {"special": True} for text, x in special.items() if text not in in_file)


def _added_tokens(text: str) -> set[str]:
    """The spellings in tokenizer.json's own list. Parsing the whole file would take a second."""
    if not (found := re.search(r'"added_tokens"\s*:\s*(?=\[)', text)):
        return set()
    with explained():
        return {token["content"] for token in json.JSONDecoder().raw_decode(text, found.end())[0]}


def _token(name: str, token: Any) -> dict[str, Any]:
    fields = token if isinstance(token, dict) else {"content": token}
    text = fields.get("content")
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise ValueError(f"tokenizer_config.json needs the content of {name} to be text.")
    return {"content": text} | {flag: bool(fields[flag]) for flag in _FLAGS if flag in fields}


def _is_llama_tokenizer(files: Files, settings: dict[str, Any], text: str) -> bool:
    """Whether transformers builds its own SentencePiece steps, and reads only the vocabulary."""
    return (
        settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
        and files.json("config.json").get("model_type") not in _OWN_CLASS
        and '"ByteLevel"' not in text
    )


def _with_llama_steps(text: str, settings: dict[str, Any]) -> str:
    """Only a `legacy` tokenizer puts a space after each special token, as well as at the start."""
    has_prefix = settings.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if settings.get("legacy") else "first"
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix,
    ]
    steps = {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": scheme,
            "split": False,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    return json.dumps(json.loads(text) | steps)


def _check_ids(text: str) -> None:
    """The library fills a table as long as the largest id, which could take all the memory."""
    if not re.search(rf":\s*[0-9]{{{len(str(MOST_TOKENS))}}}", text):  # far faster than parsing
        return
    described = json.loads(text)
    vocab = described["model"]["vocab"]  # a list has no ids of its own
    ids = [token["id"] for token in described.get("added_tokens") or ()]
    ids += vocab.values() if isinstance(vocab, dict) else []
    if (largest := max(ids, default=0)) >= MOST_TOKENS:
        raise ValueError(f"it has the id {largest:,}, and the limit is {MOST_TOKENS:,} tokens.")
