"""What the grammars of tool calls are written with, in llguidance's dialect of Lark."""

from collections.abc import Callable, Mapping, Sequence

from ..structured_output import JsonSchema, MemberSyntax, lark_string, lark_text
from .tools import Tool


class CallRules:
    """Collects the rules of one grammar. Its methods return expressions, from which a format makes its own.

    `SPACE` is a terminal of one or two spaces or newlines.
    """

    def __init__(self, tools: Sequence[Tool], marker_ids: Mapping[str, int], *, parallel: bool, required: bool) -> None:
        self.rules = [r"SPACE: /[ \n]{1,2}/"]
        self.schemas: dict[str, JsonSchema] = {}
        self.marker_ids = marker_ids
        self._tools = tools
        self._parallel = parallel
        self._required = required

    def marker(self, text: str) -> str:
        """Matches the marker's token or, if the vocabulary has none, its spelling."""
        return f"<[{self.marker_ids[text]}]>" if text in self.marker_ids else lark_string(text)

    def text(self, text: str) -> str:
        """Matches a text, and the markers in it as `marker` does."""
        return lark_text(text, self.marker_ids)

    def rule(self, expression: str, *, lazy: bool = False) -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{'[lazy]' * lazy}: {expression}")
        return name

    def several(self, call: str, separator: str = "") -> str:
        """Matches one call, or more if they may be parallel."""
        return f"{call} ({separator} {call})*" if self._parallel else call

    def any_call(self, write: Callable[[str, str], str], members: MemberSyntax | None = None) -> str:
        """Matches a call of any tool. `write` makes its expression from the name and the rule of the arguments.

        Those are a JSON object, or its `members` in another syntax. Each schema is a document of its own, so that its
        references still resolve.
        """
        calls = []
        for tool in self._tools:
            name = f"arguments_{len(self.schemas)}"
            is_held = self._required or tool.strict
            # Outside JSON, the schema also decides how a value is written, so it applies even to a lax tool.
            opening = {} if is_held else {"additionalProperties": True}
            self.schemas[name] = JsonSchema(
                definition={**opening, **(tool.parameters if is_held or members else {}), "type": "object"},
                label=f"the tool {tool.name}",
                strict=tool.strict,
                closed=is_held,
                members=members and members._replace(tokens=self.marker_ids),
            )
            calls.append(self.rule(write(tool.name, name)))
        return self.rule(" | ".join(calls))

    def json_call(self, *keys: str, ending: str = '"}"') -> str:
        """Matches {"name": ..., KEY: {...}} with any of `keys`."""

        def write(name: str, arguments: str) -> str:
            heads = " | ".join(lark_string(f'{{"name": "{name}", "{key}": ') for key in keys)
            return f"({heads}) {arguments} {ending}"

        return self.any_call(write)
