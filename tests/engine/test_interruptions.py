"""Ctrl-C, forks, other threads and readers that fall behind leave every other request whole."""

import contextlib
import itertools
import os
import random
import signal
import sys
import threading

import pytest

from tokenmill import LLM, SamplingParams, limits
from tokenmill.engine.runner import ModelRunner

from .tiny import random_ids

PARAMS = SamplingParams(max_tokens=3, seed=1, ignore_eos=True, n=2)
LONG = SamplingParams(max_tokens=1000, seed=2, ignore_eos=True)


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A shell's background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def interrupting_at(moment):
    """Sends SIGINT before the line of that number, counting those of the engine, the cache and decoding."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == moment:
            signal.raise_signal(signal.SIGINT)
        package = frame.f_globals.get("__name__", "")
        return trace if package.startswith(("tokenmill.engine", "tokenmill.cache", "tokenmill.decoding")) else None

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(None)


def test_ctrl_c_at_any_moment_loses_no_page_and_no_text_of_another_stream(tiny):
    llm = LLM(tiny, threads=1)
    [expected], whole = llm.generate("the other", LONG), llm.generate(random_ids(20), PARAMS)
    other = llm.stream("the other", LONG)
    first = next(other)
    with interrupting_at(-1) as lines:
        llm.generate(random_ids(20), PARAMS)
    interrupted = 0
    for moment in random.Random(0).sample(range(next(lines)), 300):
        try:
            with interrupting_at(moment):
                assert llm.generate(random_ids(20), PARAMS) == whole
        except KeyboardInterrupt:
            interrupted += 1
        assert len(llm._loaded.engine.scheduler.groups) == 1
    assert interrupted > 250
    assert first + "".join(other) == expected.text
    assert llm._loaded.engine.status().pages_used == 0


@pytest.mark.parametrize(("signals", "forward_ends"), [(1, True), (2, False)])
def test_only_a_second_ctrl_c_interrupts_the_forward_pass(tiny, llm, monkeypatch, signals, forward_ends):
    interrupted, run, ended = LLM(tiny, threads=1), ModelRunner.run, []

    def signalled(*arguments, **options):
        for _ in range(signals):
            signal.raise_signal(signal.SIGINT)
        ended.append(True)
        return run(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "run", signalled)
        with pytest.raises(KeyboardInterrupt):
            interrupted.generate(random_ids(40), PARAMS)
    assert bool(ended) == forward_ends
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert interrupted.generate(random_ids(40), PARAMS) == llm.generate(random_ids(40), PARAMS)


def test_a_thread_gets_its_answer_while_another_one_keeps_stepping(llm):
    heavy = llm.stream(["a"] * 4, SamplingParams(max_tokens=1000, ignore_eos=True, n=32))
    answers = []
    next(heavy)
    small = threading.Thread(target=lambda: answers.extend(llm.generate("b", PARAMS)))
    small.start()
    with contextlib.closing(heavy):
        assert any(answers for _ in heavy)
    small.join()
    assert answers == llm.generate("b", PARAMS)


def test_a_stream_that_is_not_read_stops_growing(llm, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_CHUNKS", 10)
    params = SamplingParams(max_tokens=60, seed=0, ignore_eos=True)
    unread = llm.stream("a", params)
    first = next(unread)
    [out] = llm.generate("a", params)
    [paused] = llm._loaded.engine.scheduler.running
    assert len(paused.tokens) - paused.prompt_length == 11
    assert first + "".join(unread) == out.text


def in_a_child(work):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        signal.alarm(120)
        os._exit(0 if work() else 1)
    except RuntimeError as error:
        os._exit(2 if "forked" in str(error) else 1)
    finally:
        os._exit(1)


def test_a_forked_child_may_use_an_llm_that_was_at_rest(llm):
    params = SamplingParams(regex="[a-z]{9}", seed=0)
    expected = llm.generate("a", params)
    assert in_a_child(lambda: llm.generate("a", params) == expected) == 0
    with contextlib.closing(llm.stream("a", params)) as stream:
        first = next(stream)
        assert in_a_child(lambda: llm.generate("a", params)) == 2
        assert first + "".join(stream) == expected[0].text


def test_a_mixed_cache_keeps_the_recent_tokens_of_a_sequence_that_sits_out_steps(tiny, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_CHUNKS", 2)
    llm = LLM(tiny, kv_cache="mixed", prefix_cache=False)
    params = SamplingParams(max_tokens=30, seed=0, ignore_eos=True, logprobs=True)
    [expected] = llm.generate(random_ids(40), params)
    stream = llm.stream(random_ids(40), params)
    next(stream)
    llm.generate("a", params)
    assert list(stream)[-1].completion == expected
