"""From a request's fields to the settings of `SamplingParams`, and to a constraint."""

from typing import Any

from ...structured_output import Grammar, JsonSchema
from ..errors import invalid
from ..schemas import ANY_OBJECT
from .schemas import GenerationBody, ResponseFormat

_SAME_IN_BOTH = (
    *("n", "min_tokens", "temperature", "top_p", "min_p", "logit_bias", "stop_token_ids", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "thinking_budget"),
)


def settings_of(body: GenerationBody, default_max_tokens: int | None) -> dict[str, Any]:
    """Returns keywords of `SamplingParams`. As in vLLM and llama-server, -1 means no limit or no seed."""
    if body.best_of not in (None, body.n):
        raise invalid("best_of", "best_of is supported only where it equals n", "unsupported_parameter")
    max_tokens = default_max_tokens if body.max_tokens is None else body.max_tokens
    return {name: getattr(body, name) for name in _SAME_IN_BOTH} | {
        "max_tokens": None if max_tokens == -1 else max_tokens,
        "top_k": 0 if body.top_k == -1 else body.top_k,
        "seed": None if body.seed == -1 else body.seed,
        "stop": body.stop or (),
    }


def grammar_for(body: GenerationBody) -> Grammar | None:
    """Returns the one constraint on the output, in whichever spelling, or None."""
    outputs = body.structured_outputs
    outputs.refuse_unsupported()
    plain = body.guided_json, outputs.json_schema, ANY_OBJECT if outputs.json_object else None
    schemas = [_schema_of(body.response_format), *(JsonSchema(one) for one in plain if one is not None)]
    given = [
        *(Grammar.of_schema(schema) for schema in schemas if schema),
        *(Grammar(label="regex", regex=one) for one in (body.guided_regex, outputs.regex) if one is not None),
        *(Grammar(label="choice", choice=one) for one in (body.guided_choice, outputs.choice) if one is not None),
        *(Grammar(label="grammar", rules=one) for one in (body.guided_grammar, outputs.grammar) if one),
    ]
    if len(given) > 1:
        raise invalid("response_format", "only one JSON format, regex, choice or grammar may be given")
    return given[0] if given else None


def _schema_of(form: ResponseFormat) -> JsonSchema | None:
    schema = form.json_schema.definition if form.json_schema else form.definition
    if form.type == "json_object":
        schema = schema or ANY_OBJECT
    elif (schema is None) != (form.type == "text"):
        raise invalid("response_format", "the type json_schema needs json_schema.schema, and the type text takes none")
    strict = form.json_schema is None or form.json_schema.strict
    return None if schema is None else JsonSchema(schema, "response_format", strict)
