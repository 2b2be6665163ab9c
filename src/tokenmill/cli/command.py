"""What holds for every command: no argument is dropped or misread in silence."""

import collections
import inspect
import sys
from pathlib import Path
from typing import Any, get_args, get_type_hints

from typer import Typer
from typer.core import TyperCommand


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.name.upper())
    return " / ".join([*parameter.opts, *parameter.secondary_opts])


def _may_repeat(parameter: Any) -> bool:
    """Whether an option may be given twice: a list takes every value, and a switch with no opposite adds nothing."""
    return bool(parameter.multiple or (getattr(parameter, "is_flag", False) and not parameter.secondary_opts))


def _is_text(value: str) -> bool:
    """Whether an argument was decodable. Python turns the bytes that it cannot decode into surrogates."""
    return not any("\ud800" <= character <= "\udfff" for character in value)


def _mentions_path(hint: Any) -> bool:
    return hint is Path or any(map(_mentions_path, get_args(hint)))


class _StrictCommand(TyperCommand):
    def _may_be_a_path(self, name: Any) -> bool:
        """Whether a parameter may name a file, in which case it may hold any bytes."""
        function: Any = self.callback
        return name in ("model", "named_model", "draft_model", "lora", "chat_template") or _mentions_path(
            get_type_hints(inspect.unwrap(function)).get(name)
        )

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, order = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in collections.Counter(order).items():
            if count > 1 and not _may_repeat(parameter):
                ctx.fail(f"{_spelling(parameter)} is given {count} times, but takes one value")
            given = values.get(parameter.name or "")
            texts = [text for text in (given if isinstance(given, list | tuple) else [given]) if isinstance(text, str)]
            if not (all(map(_is_text, texts)) or self._may_be_a_path(parameter.name)):
                ctx.fail(f"{_spelling(parameter)} holds bytes that are not valid {sys.getfilesystemencoding()}")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        result = super().invoke(ctx)
        if sys.stdout:
            sys.stdout.flush()  # here a closed pipe ends the command quietly; at exit, Python would print the error
        return result


def make_strict(app: Typer) -> None:
    """Makes the commands that `app` and its groups have so far refuse repeated options and undecodable text."""
    for command in app.registered_commands:
        command.cls = _StrictCommand
    for group in app.registered_groups:
        if group.typer_instance:
            make_strict(group.typer_instance)
