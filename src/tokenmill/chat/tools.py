"""The tools that a model is offered, and which of them it may or must call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from .. import limits
from .messages import InvalidChat

NAME_CHARACTER = re.compile(r"[\w.:/-]")
NAME_LENGTH = 128
NAME_PATTERN = f"^{NAME_CHARACTER.pattern}{{1,{NAME_LENGTH}}}$"
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=NO_PARAMETERS.copy)  # a JSON schema
    strict: bool = False  # whether its arguments are held to the schema even where a call is optional
    deferred: bool = False  # whether a message shows it, so that it stays out of the prompt's list and cached prefix

    @classmethod
    def from_dict(cls, tool: Any) -> Self:
        """Reads {"type": "function", "function": {...}}, or the inner dict alone."""
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
            raise InvalidChat("tools", 'a tool must be a dict such as {"type": "function", "function": {"name": ...}}')
        kinds = {"name": str, "description": str, "parameters": dict, "strict": bool}
        given = {key: function[key] for key in kinds if function.get(key) is not None}
        for key, value in given.items():
            if not isinstance(value, kinds[key]):
                raise InvalidChat("tools", f"a tool's {key!r} must be a {kinds[key].__name__}")
        if not re.fullmatch(NAME_PATTERN, given.get("name", "")):
            raise InvalidChat("tools", f"a tool's 'name' must match {NAME_PATTERN}")
        return cls(**given)

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True, kw_only=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # the tools that may be called; None allows all
    parallel: bool = True  # whether a reply may hold several calls

    @classmethod
    def from_value(cls, choice: Any, parallel: bool) -> Self:
        """Reads a mode, or a tool as `Tool.from_dict` takes it, which asks for exactly one call of that tool."""
        if choice in ("none", "auto", "required"):
            return cls(mode=choice, parallel=parallel)
        if isinstance(choice, Mapping):
            return cls(mode="required", names=[Tool.from_dict(choice).name], parallel=False)
        raise InvalidChat("tool_choice", 'tool_choice must be "none", "auto", "required" or one of the tools')

    def select(self, tools: Sequence[Tool]) -> list[Tool]:
        """Returns the tools that may be called, in their own order."""
        if len(tools) > limits.TOOLS:
            raise InvalidChat("tools", f"there are {len(tools)} tools, and the limit is {limits.TOOLS}")
        offered = {tool.name for tool in tools}
        if len(offered) < len(tools):
            raise InvalidChat("tools", "two tools have the same name")
        chosen = offered if self.names is None else set(self.names)
        if chosen - offered or (self.mode == "required" and not chosen):
            raise InvalidChat("tool_choice", "tool_choice asks for a tool that is not in tools")
        return [tool for tool in tools if tool.name in chosen and self.mode != "none"]
