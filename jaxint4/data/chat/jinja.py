"""Chat templates, rendered as transformers does. They come from checkpoints, hence the sandbox."""

import datetime
import functools
import json
import math
from collections.abc import Sized
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes

MOST_STEPS = 10_000_000  # loop iterations; a call counts as twenty
MOST_CHARACTERS = 100_000_000
_BUDGET = "_steps_left"


def render(template: str, variables: dict[str, Any]) -> str:
    variables = variables | {_BUDGET: [MOST_STEPS]}
    pieces, length = [], 0
    try:
        for piece in _compile(template).generate(variables):
            pieces.append(piece)
            _check_length(length := length + len(piece))
    except Exception as error:  # a template can raise anything
        raise ValueError(
            f"The chat template failed: {str(error) or type(error).__name__}"
        ) from error
    return "".join(pieces)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Also stops a template that runs too long, or whose values keep growing."""

    intercepted_binops = frozenset({"*", "**", "+"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and type(left) is str is type(right):  # nearly all, so it is kept quick
            _check_length(len(left) + len(right))
            return left + right
        sizes = [len(a) if isinstance(a, Sized) else a for a in (left, right)]
        if isinstance(left, Sized) or isinstance(right, Sized):
            if all(isinstance(size, int) for size in sizes):
                _check_length(sizes[0] * sizes[1] if operator == "*" else sum(sizes))
        elif operator != "+":  # raises where the result is beyond a float
            math.ceil(super().call_binop(context, operator, float(left), float(right)))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        _spend(context, 20)
        return super().call(context, function, *args, **kwargs)


class _Meter(jinja2.visitor.NodeTransformer):
    """Passes what each loop runs over, and what each `~` joins, through a filter."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_counted", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return nodes.Filter(node, "_measured", [], [], None, None, lineno=node.lineno)


@jinja2.pass_context
def _counted(context: Any, items: Any) -> list[Any]:
    items = list(items)
    _spend(context, len(items))
    return items


def _measured(text: str) -> str:
    _check_length(len(text))
    return text


def _spend(context: Any, steps: int) -> None:
    left = context[_BUDGET]
    left[0] -= steps
    if left[0] < 0:
        _refuse(f"it takes more than {MOST_STEPS:,} steps.")


def _check_length(length: int) -> None:
    if length > MOST_CHARACTERS:
        _refuse(f"it makes more than {MOST_CHARACTERS:,} characters.")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    environment.filters.update(_counted=_counted, _measured=_measured)
    compiled = environment.from_string(_Meter().visit(environment.parse(template)))
    compiled.globals = dict(compiled.globals)  # each run copies them, slowly from a ChainMap
    return compiled
