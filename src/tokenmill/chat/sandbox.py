"""Jinja as transformers sets it up for chat templates, with limits on the time and the text of one rendering."""

import json
import re
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes

from .. import limits

_BUDGET = "the budget"  # a variable that no template can name
_NOT_ASCII = re.compile("[\x7f-\ud7ff\ue000-\U0010ffff]+")  # without surrogates, which mark control tokens


class LimitExceeded(ValueError):
    """A rendering took more than its budget."""


class _Budget:
    """What one rendering may still use. Time is the thread's own, so that the load on the server changes no result."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + limits.TEMPLATE_SECONDS
        self.written = 0

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise LimitExceeded(f"the chat template takes more than {limits.TEMPLATE_SECONDS} s on this conversation")


def _check_size(size: int) -> None:
    if size > limits.TEMPLATE_CHARACTERS:
        raise LimitExceeded(
            f"prompt is too long: the chat template writes more than {limits.TEMPLATE_CHARACTERS} characters, "
            "which is beyond the maximum context length"
        )


@jinja2.pass_context
def _step(context: jinja2.runtime.Context, value: Any) -> Any:
    context[_BUDGET].check_time()
    if isinstance(value, str | list):
        _check_size(len(value))
    return value


@jinja2.pass_context
def _write(context: jinja2.runtime.Context, value: Any) -> str:
    text = str(value)
    budget = context[_BUDGET]
    budget.written += len(text)
    _check_size(budget.written)
    return text


@jinja2.pass_context
def _to_json(context: jinja2.runtime.Context, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts keys."""
    encoder = json.JSONEncoder(ensure_ascii=False, **options)
    if options.get("indent") is None:
        text = encoder.encode(value)
    else:  # indenting multiplies the size of a value by its depth
        parts = []
        size = 0
        for part in encoder.iterencode(value):
            parts.append(part)
            size += len(part)
            _check_size(size)
            context[_BUDGET].check_time()
        text = "".join(parts)
    return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text) if ensure_ascii else text


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
        self.filters |= {"tojson": _to_json, "_step": _step, "_write": _write}
        self.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        for items, times in ((left, right), (right, left)):
            if isinstance(items, str | list | tuple) and isinstance(times, int):
                _check_size(len(items) * times)
        return super().call_binop(context, operator, left, right)


_ENVIRONMENT = _Environment()
FUNCTIONS = frozenset(_ENVIRONMENT.globals)


def _filtered(value: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


class _Instrument(jinja2.visitor.NodeTransformer):
    """Rewrites each literal, and has each output, assignment, turn of a loop and call of a macro check the budget."""

    def __init__(self, rewrite: Callable[[str], str]) -> None:
        self._rewrite = rewrite

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        self.generic_visit(node)
        match node:
            case nodes.TemplateData(data=text) | nodes.Const(value=str(text)):
                return nodes.Const(self._rewrite(text), lineno=node.lineno)
            case nodes.Output():
                node.nodes = [_filtered(child, "_write") for child in node.nodes]
            case nodes.Assign():
                node.node = _filtered(node.node, "_step")  # type: ignore[arg-type]
            case nodes.For() | nodes.Macro():
                step = _filtered(nodes.Const(None, lineno=node.lineno), "_step")
                node.body.insert(0, nodes.ExprStmt(step, lineno=node.lineno))
        return node


class Program:
    """A compiled template."""

    def __init__(self, source: str, rewrite: Callable[[str], str]) -> None:
        """Each piece of text that the template itself holds goes through `rewrite`."""
        try:
            tree = _Instrument(rewrite).visit(_ENVIRONMENT.parse(source))
            assert isinstance(tree, nodes.Template)
            self._template = _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"the chat template has an error in line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError) as error:  # Jinja writes Python, which limits nesting
            raise ValueError(f"the chat template cannot be compiled: {error}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        """Raises `LimitExceeded`, or whatever the template raises."""
        return self._template.render({**variables, _BUDGET: _Budget()})
