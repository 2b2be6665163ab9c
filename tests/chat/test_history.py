"""A model's own replies are taken back as history, however particular its template is."""

import re

import pytest

from tokenmill import SamplingParams
from tokenmill.chat import ChatRequest, InvalidChat, Tool
from tokenmill.chat.messages import EFFORTS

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
        render(make_encoder("Hermes", TEMPLATES["alternates"]), [{"role": "assistant", "content": "Hi"}, *ASK])


PARTICULAR = {
    "refuses a later one": template(refuses="m.role == 'system' and not loop.first"),
    "drops a later one": template(content="{{ m.content if m.role != 'system' or loop.first }}"),
    "shows only the last": template(
        content="{{ m.content if m not in (messages | selectattr('role', 'eq', 'system') | list)[:-1] }}"
    ),
    "drops all": template(content="{{ m.content if m.role != 'system' }}"),
    "alternates": TEMPLATES["alternates"],
    "alternates around calls": TEMPLATES["alternates around calls"],
}
# The roles by their initials, with c for a turn that calls. Claude Code sends the first two, and Codex the third.
ORDERS = ["sus", "suscts", "suu", "su", "ssu", "uasu", "suctsu"]


def in_order(initials):
    roles = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
    call = {"id": "call_1", "type": "function", "function": {"name": "ferry", "arguments": "{}"}}
    more = {"c": {"tool_calls": [call]}, "t": {"tool_call_id": call["id"]}}
    return [{"role": roles[one], "content": f"word{at}", **more.get(one, {})} for at, one in enumerate(initials)]


@pytest.mark.parametrize("kind", PARTICULAR)
def test_no_order_of_roles_that_a_client_sends_loses_a_message(kind):
    encoder = make_encoder("Hermes", PARTICULAR[kind])
    for initials in ORDERS:
        shown = render(encoder, messages := in_order(initials))
        assert re.findall(r"word\d", shown) == [message["content"] for message in messages]


def test_system_messages_stay_the_systems_where_a_template_shows_them():
    assert render(make_encoder("Hermes", template()), in_order("suscts")).count("system:word") == 3
    assert "system:word0\n\nword1" in render(make_encoder("Hermes", PARTICULAR["drops a later one"]), in_order("ssu"))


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


def test_tools_go_where_the_template_reads_them():
    on_system = PLAIN.replace("{{ m.content }}", "{{ m.content }}{{ '<' ~ m.KEY ~ '>' if m.KEY }}")
    for name, source, start in [
        ("Hermes", "{{ xml_tools | map(attribute='function.name') | join if xml_tools }}" + PLAIN, "ferryclock<|im_"),
        ("Phi4Mini", on_system.replace("KEY", "tools"), 'tools.<[{"name": "ferry"'),
        ("Olmo3", on_system.replace("KEY", "functions"), 'tools.<[{"type": "function"'),
    ]:
        shown = render(make_encoder(name, source), ASK)
        assert start in shown
        assert "You may call" not in shown


def test_a_tool_that_the_template_fails_on_is_described_in_the_messages():
    source = "{% for t in tools or [] %}{{ t.function.name + t.function.parameters.get('default', '') }}{% endfor %}"
    encoder = make_encoder("Hermes", source + PLAIN)
    assert render(encoder, ASK).startswith("ferryclock")
    assert '"default": 1' in render(encoder, ASK, tools=[Tool(name="f", parameters={"default": 1})])


REFUSES_BOTH = template(
    refuses="m.tool_calls and m.content and m.thinking",
    content="{{ '<' ~ m.thinking ~ '>' if m.thinking }}{{ m.content }}",
)
AS_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<' ~ p.thinking ~ '>' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
)


@pytest.mark.parametrize(
    ("name", "source", "shown"),
    [
        ("Harmony", REFUSES_BOTH, "assistant:<Why.\n\nWait.>("),
        ("Harmony", template(), "assistant:Wait.("),
        (
            "MuseGlimmer",
            template(content="{{ m.reasoning_content }}{{ m.content if not m.tool_calls }}"),
            "assistant:Why.Wait.<|im_end|><|im_start|>assistant:(",
        ),
        ("MistralArgs", template(content=AS_PARTS), "assistant:<Why.>Wait.("),
    ],
    ids=["as reasoning", "in place", "as a message", "as parts"],
)
def test_reasoning_and_text_before_calls_are_shown_where_the_template_can(name, source, shown):
    turn = {"role": "assistant", "content": "Wait.", "reasoning_content": "Why.", "tool_calls": [{"name": "clock"}]}
    assert shown in render(make_encoder(name, source), [*ASK, turn, {"role": "tool", "content": "late"}])


@pytest.mark.parametrize(
    ("name", "levels", "expected"),
    [
        ("Hermes", None, ["", "minimal", "low", "medium", "high", "xhigh", "max"]),
        ("Qwen3Coder", ["low", "medium", "xhigh"], ["", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]),
        ("MistralArgs", ["none", "high"], ["", *["high"] * 6]),
        ("Harmony", None, ["low", "low", "low", "medium", "high", "high", "high"]),
        ("MuseGlimmer", None, ["low", "low", "low", "medium", "high", "xhigh", "xhigh"]),
    ],
)
def test_a_reasoning_effort_becomes_the_nearest_that_the_model_has(name, levels, expected):
    variable = "reasoning_strength" if name == "MuseGlimmer" else "reasoning_effort"
    check = f"{{{{ raise_exception('no') if {variable} and {variable} not in {levels} }}}}" * bool(levels)
    encoder = make_encoder(name, f"{check}{{{{ {variable} }}}},{{{{ enable_thinking }}}},{PLAIN}")
    shown = [render(encoder, ASK, tools=[], reasoning_effort=effort).split(",")[:2] for effort in EFFORTS]
    assert shown == [[level, str(effort != "none")] for level, effort in zip(expected, EFFORTS, strict=True)]
    with pytest.raises(InvalidChat, match="reasoning_effort must be one of"):
        render(encoder, ASK, reasoning_effort="some")


def test_no_reasoning_effort_closes_a_block_that_the_template_always_opens():
    request = ChatRequest(messages=ASK, reasoning_effort="none")
    assert request.prepare(encoder_of("Hermes", PLAIN + "<think>"), SamplingParams(), 99).params.thinking_budget == 1
