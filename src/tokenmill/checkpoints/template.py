"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def compile_template(source: str, special_tokens: Mapping[str, str]) -> Callable[[Sequence[Mapping[str, Any]]], str]:
    """The function from messages to the prompt that asks for the assistant's turn."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template has an error in line {error.lineno}: {error.message}") from None

    def render(messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            return template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True, **special_tokens
            )
        except Exception as error:  # a template is a program, and can fail as any
            raise ValueError(f"the chat template rejects these messages: {error}") from None

    return render
