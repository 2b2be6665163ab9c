"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import itertools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

_TOOL_INSTRUCTIONS = """You may call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>"""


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


def _with_system_text(messages: list[Message], text: str, role: str) -> list[Message]:
    first, *rest = messages
    if first["role"] == role:
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": role, "content": text}, *messages]


def _calls_as_text(messages: list[Message]) -> list[Message]:
    """Calls and results in the Hermes form. Results become one user turn, since many templates insist on turns."""
    plain: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            calls = [
                f"<tool_call>\n{_to_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls") or ()
            ]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))})
    return plain


class ChatTemplate:
    """Most templates skip in silence what they do not know. So each is tried on a sample, and tools, calls and results
    that it would lose are written into the messages' text.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"the chat template has an error in line {error.lineno}: {error.message}") from None
        self._variables = {"documents": None, "add_generation_prompt": True, **special_tokens}

        question = {"role": "user", "content": "?"}
        function = {"name": "sample_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        call = {"id": "123456789", "type": "function", "function": {"name": "sample_call", "arguments": {}}}
        exchange: list[Message] = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "sample_result", "tool_call_id": call["id"]},
        ]
        self._shows_system = self._shows([{"role": "system", "content": "sample_rule"}, question], None, "sample_rule")
        self._shows_tools = self._shows([question], tools, "sample_tool")
        self._shows_calls = self._shows([question, *exchange], tools, "sample_call", "sample_result")

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] | None, variables: Mapping[str, Any]) -> str:
        """The prompt that asks for the assistant's turn."""
        turns: list[Message] = [{**message, "content": message.get("content") or ""} for message in messages]
        if not self._shows_calls and any(turn["role"] == "tool" or turn.get("tool_calls") for turn in turns):
            turns = _calls_as_text(turns)
        if tools and not self._shows_tools:
            text = _TOOL_INSTRUCTIONS.format(tools="\n".join(map(_to_json, tools)))
            turns = _with_system_text(turns, text, "system" if self._shows_system else "user")
        return self._run(turns, tools or None, variables)

    def _run(self, messages: Sequence[Message], tools: Sequence[Tool] | None, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._variables, **variables, "messages": messages, "tools": tools})
        except Exception as error:  # a template is a program, and can fail as any
            raise ValueError(f"the chat template rejects these messages: {error}") from None

    def _shows(self, messages: Sequence[Message], tools: Sequence[Tool] | None, *words: str) -> bool:
        try:
            prompt = self._run(messages, tools, {})
        except ValueError:
            return False
        return all(word in prompt for word in words)
