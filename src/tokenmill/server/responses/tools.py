"""The tools of a request as a model sees them: a flat list of functions."""

from typing import NamedTuple

from ... import chat
from ...chat.tools import NAME_LENGTH
from ..errors import invalid
from . import schemas
from .schemas import CustomTool, FunctionTool, ResponseBody

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def flat_name(named: schemas.FunctionCall | schemas.CustomCall | schemas.NamedTool) -> str:
    return _joined(named.namespace, named.name)


def _joined(namespace: str, name: str) -> str:
    """Models know this form from the tools of MCP servers, and unlike a dot it fits into a name in Python."""
    return f"{namespace}__{name}" if namespace else name


class Offer(NamedTuple):
    """A tool, and the namespace that it came in, if any."""

    tool: FunctionTool | CustomTool
    namespace: str = ""
    preface: str = ""  # the namespace's description, which only its first tool shows

    @property
    def name(self) -> str:
        return _joined(self.namespace, self.tool.name)

    def for_chat(self) -> chat.Tool:
        """A custom tool becomes a function that takes a string. Its grammar is shown, not enforced."""
        tool = self.tool
        if len(self.name) > NAME_LENGTH:
            raise invalid("tools", f"with its namespace, {self.name!r} has more than {NAME_LENGTH} characters")
        description = "\n".join(filter(None, [self.preface, tool.description]))
        if isinstance(tool, FunctionTool):
            return chat.Tool(name=self.name, description=description, parameters=tool.parameters, strict=tool.strict)
        if grammar := tool.format.get("definition"):
            description += f"\nThe input must follow this grammar:\n{grammar}"
        return chat.Tool(name=self.name, description=description, parameters=_FREE_TEXT, strict=True)


def offers_of(body: ResponseBody) -> list[Offer]:
    offers = []
    for tool in body.tools:
        if isinstance(tool, schemas.Namespace):
            offers += [Offer(one, tool.name, "" if index else tool.description) for index, one in enumerate(tool.tools)]
        elif not isinstance(tool, schemas.CachedSearch):
            offers.append(Offer(tool))
    return offers


def tool_choice_of(body: ResponseBody) -> chat.ToolChoice:
    choice = body.tool_choice
    if isinstance(choice, schemas.NamedTool):
        return chat.ToolChoice(mode="required", names=[flat_name(choice)], parallel=False)
    if isinstance(choice, schemas.ToolSubset):
        names = [flat_name(tool) for tool in choice.tools]
        return chat.ToolChoice(mode=choice.mode, names=names, parallel=body.parallel_tool_calls)
    return chat.ToolChoice(mode=choice, parallel=body.parallel_tool_calls)
