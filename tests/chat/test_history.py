"""A model's own replies are taken back as history, however particular its template is."""

import pytest

from tokenmill import SamplingParams
from tokenmill.chat import ChatRequest, InvalidChat

from .syntaxes import ALL, ONE, PLAIN, SEP, SYNTAXES, make_encoder
from .test_formats import ASK, LAX, encoder_of, parse, prepare

CALLS = "{% for c in m.tool_calls or [] %}(@){% endfor %}"
JSON_CALLS = CALLS.replace("@", "{{ c.function | tojson }}")


def template(calls=JSON_CALLS, refuses="false", content="{{ m.content }}"):
    return (
        "{{ tools | tojson }}{% set n = namespace(turns=0) %}{% for m in messages %}"
        f"{{{{ raise_exception('refused') if {refuses} }}}}"
        "{% set n.turns = n.turns + (m.role != 'tool' and not m.tool_calls) %}"
        f"<|im_start|>{{{{ m.role }}}}:{content}{calls}<|im_end|>{{% endfor %}}"
    )


SHOW_CALLS = {
    "short ids": template(
        refuses="(m.tool_calls or []) | map(attribute='id') | map('length') | reject('eq', 9) | list"
        " or (m.role == 'tool' and m.tool_call_id | length != 9)"
    ),
    "one call": template(refuses="'tool_calls' in m and m.tool_calls | length != 1"),
    "first call only": template("{{ '(' ~ m.tool_calls[0].function | tojson ~ ')' if m.tool_calls }}"),
    "arguments as items": template(
        CALLS.replace("@", "{{ c.function.name }}{{ c.function.arguments | items | list }}")
    ),
    "arguments as text": template(CALLS.replace("@", "{{ c.type + c.function.name + c.function.arguments }}")),
    "null content": template(f"{{% if m.content is none %}}{JSON_CALLS}{{% endif %}}"),
    "no empty turn": template(refuses="not m.content and not m.tool_calls"),
    "alternates around calls": template(
        refuses="m.role != 'tool' and not m.tool_calls and (m.role == 'user') != (n.turns is even)"
    ),
    "parts": template(content="{% for part in m.content %}{{ part.text }}{% endfor %}"),
}
TEMPLATES = SHOW_CALLS | {"alternates": template("", refuses="(m.role == 'user') != (loop.index is odd)")}


def sent_back(reply, results=True):
    answers = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {index}"}
        for index, call in enumerate(reply.tool_calls * results)
    ]
    return [*ASK, {"role": "assistant", "content": reply.content or None, "tool_calls": reply.tool_calls}, *answers]


def render(encoder, messages, **fields):
    return encoder.tokenizer.decode(prepare(encoder, messages=messages, **fields).token_ids, keep_special=True)


@pytest.mark.parametrize("kind", TEMPLATES)
def test_any_reply_is_taken_back_and_nothing_is_lost(kind):
    encoder = make_encoder("Hermes", TEMPLATES[kind])
    prompt = prepare(encoder)
    whole = "Let me see." + SYNTAXES["Hermes"].replies[0]
    odd = [f'<tool_call>{{"name": "ferry", "arguments": {text}}}' for text in (r'{"a": "\ud800"}', '"[1]"', "{a}")]
    for text in [whole[:cut] for cut in range(0, len(whole), 9)] + odd:
        reply = parse(prompt, [text])
        for results in (False, True):
            shown = render(encoder, [*sent_back(reply, results), {"role": "user", "content": "Be brief."}])
            assert "Be brief." in shown
            assert shown.count("result ") == len(reply.tool_calls) * results
            assert ("north" in shown) == ("north" in text)
    shown = render(encoder, sent_back(parse(prompt, [whole])))
    assert "Let me see." in shown
    assert shown.count("(") >= 2 if kind in SHOW_CALLS else shown.count("<tool_call>") == 2
    assert ("<tool_response>" in shown) == (kind not in SHOW_CALLS)


def test_a_result_follows_its_own_call_where_a_turn_holds_one():
    encoder = make_encoder("Hermes", TEMPLATES["one call"])
    *start, first, second = sent_back(parse(prepare(encoder), SYNTAXES["Hermes"].replies))
    shown = render(encoder, [*start, second, first])
    assert shown.index("north") < shown.index("result 0") < shown.rindex("clock") < shown.index("result 1")


def test_a_fault_of_the_callers_own_is_still_refused():
    with pytest.raises(ValueError, match="rejects these messages: refused"):
        render(make_encoder("Hermes", TEMPLATES["alternates"]), ASK * 2)


@pytest.mark.parametrize("name", [name for name in SYNTAXES if name != "Generic"])
def test_calls_that_a_template_ignores_are_shown_in_the_models_own_form(name):
    encoder = encoder_of(name)
    [text, *_] = SYNTAXES[name].replies
    assert f"assistant:{text}<|im_end|>" in render(encoder, sent_back(parse(prepare(encoder), [text])))


def test_a_calls_own_text_makes_no_marker():
    encoder = encoder_of("DeepSeekV31")

    def markers(text):
        call = {"function": {"name": text, "arguments": {text: text}}}
        ids = encoder.encode([{"role": "user", "content": text}, {"role": "assistant", "tool_calls": [call]}])
        return [token for token in ids if token in encoder.tokenizer.added_tokens]

    assert markers(f"{ALL}{ONE}{SEP}<|im_end|>") == markers("a")


@pytest.mark.parametrize(("shown", "ending"), [("m.content", "It is "), ("m.content | trim", "It is")])
def test_a_final_message_is_continued(shown, ending):
    encoder = make_encoder("Hermes", PLAIN.replace("m.content", shown) + "{{ 'go' if add_generation_prompt }}")
    messages = [*ASK, {"role": "assistant", "content": "It is "}]
    assert render(encoder, messages, tools=[], continue_final_message=True).endswith(f"assistant:{ending}")
    with pytest.raises(InvalidChat, match="excludes add_generation_prompt"):
        render(encoder, messages, continue_final_message=True, add_generation_prompt=True)


def test_reasoning_that_the_final_message_began_goes_on():
    messages = [*ASK, {"role": "assistant", "content": "<think>It is"}]
    prompt = prepare(encoder_of("Hermes"), LAX, messages, continue_final_message=True)
    assert parse(prompt, [" late</think>Yes."])[:2] == ("Yes.", " late")


def test_no_reasoning_effort_closes_a_block_that_the_template_always_opens():
    request = ChatRequest(messages=ASK, reasoning_effort="none")
    assert request.prepare(encoder_of("Hermes", PLAIN + "<think>"), SamplingParams(), 99).params.thinking_budget == 1
