"""The terminal chat's slash commands, and what it does when the context is full."""

import json

import pytest

from tokenmill import LLM, SamplingParams
from tokenmill.cli import chat, text


@pytest.fixture
def talk(tiny, monkeypatch):
    """Pipes lines into a chat. Returns the contents of the messages that each answer was given."""
    llm, told, answer = LLM(tiny, max_context=200), [], text.answer

    def spy(session, messages):
        told.append([message["content"] for message in messages])
        return answer(session, messages) | {"content": f"r{session.params.max_tokens}"}

    def talk(*lines):
        monkeypatch.setattr(chat.stdin, "is_terminal", lambda: False)
        monkeypatch.setattr(chat.stdin, "piped_messages", lambda: lines)
        chat._converse(
            chat.Conversation(text.Session(llm, SamplingParams(max_tokens=3), llm._loaded.chat, None), "s"), False
        )
        return told

    monkeypatch.setattr(text, "answer", spy)
    return talk


def test_slash_commands(talk, tmp_path, capsys):
    file = tmp_path / "saved.json"
    lines = [
        "a",
        "b",
        "/undo",
        "/set max-tokens 2",
        "/retry",
        "/system t",
        "/etc/hosts",
        f"/save {file}",
        "/clear",
        "c",
    ]
    assert talk(*lines, f"/load {file}", "/help", "d", "/exit", "never") == [
        ["s", "a"],
        ["s", "a", "r3", "b"],
        ["s", "a"],
        ["t", "a", "r2", "/etc/hosts"],
        ["t", "c"],
        ["t", "a", "r2", "/etc/hosts", "r2", "d"],
    ]
    assert len(json.loads(file.read_text())) == 5
    assert "/retry " in capsys.readouterr().err
    for line, message in [(f"/save {file}", "does not exist yet"), ("/set top_p 7", "top_p"), ("/undo", "no turn")]:
        with pytest.raises(ValueError, match=message):
            talk(line)


def test_a_full_context_drops_the_oldest_turns_and_says_so(talk, capsys):
    told = talk(*(f"question {number}" for number in range(12)))
    assert all(messages[0] == "s" for messages in told)
    assert told[-1][-1] == "question 11"
    cut = next(messages for messages in told if messages[1] != "question 0")
    first = int(cut[1].split()[1])
    assert f'no longer sees turns 1 to {first}, up to "question {first - 1}"' in capsys.readouterr().err
    with pytest.raises(ValueError, match="too long"):
        talk("1," * 200)


def test_ctrl_c_keeps_the_reply_as_far_as_it_came(thinker, monkeypatch):
    def stream(*arguments, **options):
        yield from ("<think>hm</think>", "So ", "far")
        raise KeyboardInterrupt

    llm = LLM(thinker)
    monkeypatch.setattr(llm, "stream", stream)
    conversation = chat.Conversation(text.Session(llm, SamplingParams(), llm._loaded.chat, None), None)
    with pytest.raises(KeyboardInterrupt):
        conversation.ask("a")
    assert conversation._messages(0, [])[-1] == {"role": "assistant", "content": "So far", "reasoning_content": "hm"}


@pytest.mark.parametrize("moment", [0, -2, -1])
def test_ctrl_c_while_printing_loses_nothing_that_was_shown(llm, monkeypatch, moment):
    """The chunks are followed by the line's end, and then by the speed."""
    printed, params = [], SamplingParams(choice=["abc"], seed=0)
    chunks = list(llm.stream("a", params))

    def interrupted_print(*parts, **options):
        printed.append("".join(parts) if "end" in options else "")
        if len(printed) - 1 == moment % (len(chunks) + 2):
            raise KeyboardInterrupt

    monkeypatch.setattr(text, "print", interrupted_print, raising=False)
    with pytest.raises(text.Interrupted) as stopped:
        text.answer(text.Session(llm, params, llm._loaded.chat, None), "a")
    assert stopped.value.text == "".join(printed) != ""
