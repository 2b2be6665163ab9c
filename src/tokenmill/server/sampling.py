"""From a request's fields to the settings of `SamplingParams`."""

from typing import Any

from llguidance.gbnf_to_lark import any_to_lark

from .errors import invalid
from .schemas import GenerationBody, Object, ResponseFormat
from .unsupported import refuse_unsupported

_ANY_OBJECT = {"type": "object"}
_SAME_IN_BOTH = (
    *("n", "min_tokens", "temperature", "top_p", "min_p", "logit_bias", "stop_token_ids", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "thinking_budget"),
)


def settings_of(body: GenerationBody, default_max_tokens: int | None) -> dict[str, Any]:
    """In the other servers, -1 means no limit or no seed."""
    if body.best_of not in (None, body.n):
        raise invalid("best_of", "best_of is supported only where it equals n", "unsupported_parameter")
    max_tokens = default_max_tokens if body.max_tokens is None else body.max_tokens
    return {name: getattr(body, name) for name in _SAME_IN_BOTH} | {
        "max_tokens": None if max_tokens == -1 else max_tokens,
        "top_k": 0 if body.top_k == -1 else body.top_k,
        "seed": None if body.seed == -1 else body.seed,
        "stop": body.stop or (),
    }


def constraint_for(body: GenerationBody) -> dict[str, Any]:
    """The one setting that constrains the output, or none."""
    outputs = body.structured_outputs
    refuse_unsupported(outputs.model_extra or {})
    spellings = [
        ("json_schema", _schema_of(body.response_format)),
        ("json_schema", body.guided_json),
        ("json_schema", outputs.json_schema),
        ("json_schema", _ANY_OBJECT if outputs.json_object else None),
        ("regex", body.guided_regex),
        ("regex", outputs.regex),
        ("choice", body.guided_choice),
        ("choice", outputs.choice),
        ("grammar", _as_lark(body.guided_grammar)),
        ("grammar", _as_lark(outputs.grammar)),
    ]
    given = [(name, value) for name, value in spellings if value is not None]
    if len(given) > 1:
        raise invalid("response_format", "only one JSON format, regex, choice or grammar may be given")
    return dict(given)


def _schema_of(form: ResponseFormat) -> Object | None:
    schema = form.json_schema.definition if form.json_schema else form.definition
    if form.type == "json_object":
        return schema or _ANY_OBJECT
    if (schema is None) != (form.type == "text"):
        raise invalid("response_format", "the type json_schema needs json_schema.schema, and the type text takes none")
    return schema


def _as_lark(grammar: str | None) -> str | None:
    """The other servers take GBNF."""
    try:
        return str(any_to_lark(grammar)) if grammar else None
    except Exception as error:  # the converter raises no narrower class
        raise invalid("grammar", f"the grammar is neither Lark nor GBNF: {error}") from None
