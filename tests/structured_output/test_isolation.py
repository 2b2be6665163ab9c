"""Whatever a constraint does, it harms only its own request, and its process ends with that."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tokenmill import LLM, SamplingParams, limits
from tokenmill.decoding import Grammars
from tokenmill.structured_output import Cancelled, Grammar, JsonSchema, matcher

from ..engine.tiny import EOS, VOCABULARY, write_model, write_tokenizer
from ..server.process import wait_until
from .judging import judge

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


def chain(length):
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def slow():
    """A grammar that is within the limits on size, and compiles for seconds."""
    return Grammar.of_schema(JsonSchema({"properties": {f"p{n}": {"pattern": f"^a{{{n}}}$"} for n in range(20_000)}}))


def live_children(grammars):
    pid = grammars._server._process.pid
    listed = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(child) for child in listed if ") Z " not in _status(child)]


def _status(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ") Z "


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("constrained"))
    write_tokenizer(folder, added=["<b>", "</b>", *(f"<surplus{number}>" for number in range(30))])
    return LLM(folder, threads=1)


def test_a_thousand_references_in_a_chain(grammars, tokenizer):
    allows = judge(grammars.compile(Grammar.of_schema(JsonSchema(chain(1000)))), tokenizer)
    assert (allows("[[[]]]"), allows("[[1]]")) == (True, False)


@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": chain(45_000)},
        {"grammar": "start: " + "(" * 100_000 + '"a"' + ")" * 100_000},
        {"grammar": "root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000},
        {"regex": "(" * 100_000 + "a" + ")" * 100_000},
        {"choice": [str(number) for number in range(limits.CHOICES + 1)]},
        {"regex": "a" * limits.CONSTRAINT_BYTES},
    ],
    ids=["references", "lark", "gbnf", "regex", "choices", "bytes"],
)
def test_a_constraint_past_all_bounds_is_an_error_and_the_next_one_works(llm, constraint):
    with pytest.raises(ValueError, match=next(iter(constraint))):
        llm.generate("a", SamplingParams(**constraint))
    assert llm.generate("a", SamplingParams(choice=["yes"]))[0].text == "yes"


def test_compiling_has_a_deadline(grammars, monkeypatch):
    monkeypatch.setattr(limits, "CONSTRAINT_SECONDS", 0.01)
    monkeypatch.setattr(matcher, "_QUICK_SECONDS", 0.01)
    with pytest.raises(ValueError, match="too complex"):
        grammars.compile(slow())


def test_work_for_a_client_that_has_gone_is_dropped(tokenizer):
    grammars, answers = Grammars(tokenizer, VOCABULARY, [EOS]), iter([False, True])
    with pytest.raises(Cancelled):
        grammars.compile(slow(), cancelled=lambda: next(answers))
    wait_until(lambda: not live_children(grammars))
    server = grammars._server._process
    grammars = None
    gc.collect()
    assert server.poll() is not None


@pytest.mark.parametrize("count", [2001, limits.CHOICES])
def test_many_choices(llm, count):
    choices = [f"{number} a" for number in range(count)]
    assert {out.text for out in llm.generate("a", SamplingParams(choice=choices, n=3, seed=0))} <= set(choices)


def test_many_alternatives_in_a_grammar(llm):
    words = [f"w{number}." for number in range(3000)]
    grammar = "start: " + " | ".join(f'"{word}"' for word in words)
    assert llm.generate("a", SamplingParams(grammar=grammar, seed=0))[0].text in words


def test_an_added_token_is_text_and_a_token_past_the_model_is_spelt(llm):
    for text in ("<b>yes</b>", "<surplus29>", "</s>", "a\x7f"):
        assert llm.generate("a", SamplingParams(choice=[text], seed=0))[0].text == text


def test_a_mask_that_is_late_holds_up_only_its_own_request(llm):
    params = SamplingParams(regex="[a-z]{20}", seed=0)
    [expected], [free] = llm.generate("a", params), llm.generate("b", GREEDY)
    wait_until(lambda: not live_children(llm._loaded.grammars))
    stream = llm.stream("a", params)
    first = next(stream)
    [child] = live_children(llm._loaded.grammars)
    os.kill(child, signal.SIGSTOP)
    try:
        assert llm.generate("b", GREEDY) == [free]
    finally:
        os.kill(child, signal.SIGCONT)
    assert first + "".join(stream) == expected.text
    wait_until(lambda: not live_children(llm._loaded.grammars))


@pytest.mark.parametrize("victim", ["child", "server"])
def test_a_process_that_dies_fails_one_request_at_most(llm, victim):
    grammars = llm._loaded.grammars
    stream = llm.stream("a", SamplingParams(regex="[a-z]{20}"))
    next(stream)
    server = grammars._server._process
    for pid in live_children(grammars) + [server.pid] * (victim == "server"):
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(ValueError, match="cannot go on within its constraint"):
        list(stream)
    wait_until(lambda: victim == "child" or server.poll() is not None)
    assert llm.generate("a", SamplingParams(choice=["yes"]))[0].text == "yes"
    assert llm._loaded.engine.status().pages_used == 0


def test_more_constraints_than_processes_are_kept_for(llm, monkeypatch):
    monkeypatch.setattr(matcher, "_KEPT_PROCESSES", 2)
    words = [f"word {number}" for number in range(12)]
    stream = llm.stream(["a"] * 12, [SamplingParams(choice=[word]) for word in words])
    wait_until(lambda: len(live_children(llm._loaded.grammars)) <= 2)
    assert sorted(chunk.completion.text for chunk in stream if chunk.completion) == sorted(words)


def test_waiting_for_a_grammar_to_compile_again_admits_no_more_such_requests(llm, monkeypatch):
    monkeypatch.setattr(matcher, "_KEPT_PROCESSES", 0)
    monkeypatch.setattr("tokenmill.engine.request._STALLED_SECONDS", 0)
    monkeypatch.setattr(llm._loaded.engine.scheduler, "_places", 2)
    before = llm._loaded.engine.status().preemptions
    streams = [llm.stream("a", SamplingParams(choice=[f"word {number}"])) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map("".join, streams)) == [f"word {number}" for number in range(6)]
    assert llm._loaded.engine.status().preemptions == before
