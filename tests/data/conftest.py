import json
import re

import pytest

import jaxint4 as j4
from jaxint4.models.files import Files

# The markers in the publishers' templates, which their tokenizers hold as special tokens.
MARKER = re.compile(r"<[|｜][^<> ]*[|｜]>|<(?:start|end)_of_turn>|\[gMASK\]|<sop>|\[/?INST\]")  # noqa: RUF001


@pytest.fixture(scope="session")
def tokenizer_for(float_model):
    """Makes the byte tokenizer with another template, and that template's markers as tokens."""

    def make(template, special=(), stops=(), files=None, **settings):
        markers = list(dict.fromkeys([*MARKER.findall(template or ""), *special]))
        settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template} | settings
        given = {
            "tokenizer_config.json": settings | {"additional_special_tokens": markers},
            "generation_config.json": {"eos_token_id": [259 + markers.index(x) for x in stops]},
        } | (files or {})
        written = {name: json.dumps(value).encode() for name, value in given.items()}
        return j4.Tokenizer(Files(tuple((dict(float_model.files.contents) | written).items())))

    return make


@pytest.fixture(scope="session")
def shown():
    """Reads rows, and returns each example as text with what is learned in «»."""

    def show(rows, tokenizer, *columns, **options):
        from jaxint4.reports.preview import parts_of

        examples = j4.read_examples(rows, tokenizer, *columns, **options)
        parts = (parts_of(example, tokenizer) for example in examples)
        return ["".join(f"«{x}»" if learned else x for x, learned in one) for one in parts]

    return show
