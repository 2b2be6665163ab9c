"""What the bodies of all APIs have in common. Ranges that `SamplingParams` checks are not repeated in any of them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError, model_validator

from .. import limits
from ..chat import check_json_size
from ..chat.tools import NAME_PATTERN
from .errors import invalid

T = TypeVar("T")
# A complaint about each of a million items would hold the GIL for seconds.
Items = Annotated[list[T], Field(fail_fast=True)]
Ids = Items[StrictInt]
Object = dict[str, Any]
ANY_OBJECT = {"type": "object"}  # the schema of JSON mode
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(max_length=limits.STOP_STRING_CHARACTERS)]
Stops = Annotated[Items[Stop], Field(max_length=limits.STOP_STRINGS)]
Texts = Annotated[Items[str], Field(max_length=limits.POOLED_TEXTS)]
ToolName = Annotated[str, Field(pattern=NAME_PATTERN)]
CacheSalt = Annotated[str, Field(max_length=limits.CACHE_SALT_CHARACTERS)]
Detail = Literal["auto", "low", "high", "original"]  # of an image
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# Fields that would change the answer and are not honoured, each with the values that ask for nothing. Null always does.
Unsupported = Mapping[str, Sequence[Any]]


def _parse_if_text(schema: Any) -> Any:
    if not isinstance(schema, str):
        return schema
    check_json_size(schema.encode())
    return pydantic_core.from_json(schema)


Schema = Annotated[Object, BeforeValidator(_parse_if_text)]


def _depth(fault: pydantic_core.ErrorDetails) -> tuple[int, bool]:
    return len(fault["loc"]), fault["type"] != "string_type"


class Part(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    def refuse_unsupported(self) -> None:
        """Fields that are not listed pass, as they do in other servers: clients send labels and hints of many kinds."""
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and value not in self.unsupported[name]:
                raise invalid(name, f"{name} is not supported with this value", "unsupported_parameter")


class Body(Part):
    task: ClassVar[str | None] = "generate"  # of the model that it needs
    prompt_field: ClassVar[str] = "prompt"  # which is to blame for a prompt that is too long

    model: str = ""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        check_json_size(raw)
        try:
            body = cls.model_validate_json(raw)
        except ValidationError as error:
            # Of the complaints from each member of a union, the deepest is about the one that was meant.
            fault = max(error.errors(include_input=False), key=_depth)
            path = [str(step) for step in fault["loc"] if step != "str" and not {"[", "-"} & set(str(step))]
            raise invalid(path[0] if path else None, f"{'.'.join(path) or 'body'}: {fault['msg']}") from None
        body.refuse_unsupported()
        return body
