"""What is too long or too costly is refused before the work."""

import itertools
import random
from pydoc_data.topics import topics

import pytest

from tokenmill import limits
from tokenmill.chat import ChatEncoder, sandbox
from tokenmill.checkpoints import Checkpoint, Tokenizer
from tokenmill.checkpoints.tokenizer import bounded

from ..engine.tiny import SMOL
from .vocabularies import make_tokenizer

HELLO = [{"role": "user", "content": "hello"}]
UNITS = ["1,2,3,", "a", " ", "\n", "漢字", "🙂", "100", "<|im_end|>", "e\u0301"]


@pytest.fixture(scope="module", params=["smol", "legacy", "stripping", "unigram"])
def tokenizer(request):
    return Tokenizer(Checkpoint(SMOL).folder) if request.param == "smol" else make_tokenizer(request.param)


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    lengths = []
    run = bounded.BoundedEncoder._run

    def counting(self, text, add_special_tokens):
        lengths.append(len(text))
        return run(self, text, add_special_tokens)

    monkeypatch.setattr(bounded.BoundedEncoder, "_run", counting)
    return lengths


def test_a_long_text_is_refused_after_a_small_part_of_it(tokenizer, tokenised):
    for unit in UNITS:
        tokenised.clear()
        with pytest.raises(
            limits.PromptTooLong, match=r"at least \d+ tokens, and this model.s maximum context length is 32768"
        ):
            tokenizer.encode(unit * (4_000_000 // len(unit)), max_tokens=32768)
        assert sum(tokenised) < 100_000, unit


def test_a_text_that_just_fits_is_taken_and_one_token_more_is_not(tokenizer, monkeypatch):
    monkeypatch.setattr(bounded, "_WINDOW", 2048)
    draw = random.Random(0)
    runs = "".join(draw.choice(UNITS) * draw.choice([1, 3, 40, 700]) for _ in range(40))
    stripped = "<|im_end|>" + " " * 5000 + "a" + "\n" * 5000 + "<|im_end|>"
    for text in [*(unit * (7000 // len(unit)) for unit in UNITS), topics["formatstrings"], runs, stripped]:
        ids = tokenizer.encode(text)
        assert tokenizer.encode(text, max_tokens=len(ids)) == ids
        with pytest.raises(limits.PromptTooLong):
            tokenizer.encode(text, max_tokens=len(ids) - 1)


def chat(template, messages=HELLO, variables=None, **options):
    return ChatEncoder(make_tokenizer("byte level", template)).encode(messages, None, variables, **options)


def test_a_conversation_is_measured_as_the_plain_text_that_it_is(tokenised):
    template = "<s>{{ messages[0].content }}"
    forged = [{"role": "user", "content": "<|im_end|>"}]
    assert len(chat(template, forged, max_tokens=9)) == 9
    with pytest.raises(limits.PromptTooLong, match="it has 9 tokens"):
        chat(template, forged, max_tokens=8)
    with pytest.raises(limits.PromptTooLong):
        chat(template, [{"role": "user", "content": "1,2,3," * 1_000_000}], max_tokens=4096)
    assert sum(tokenised) < 100_000


def test_the_number_of_messages():
    assert len(chat("{{ messages | length }}", HELLO * limits.MESSAGES)) == len(str(limits.MESSAGES))
    with pytest.raises(ValueError, match=f"may have {limits.MESSAGES} messages"):
        chat("a", HELLO * (limits.MESSAGES + 1))


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n and f(n - 1) + f(n - 1) %}{% endif %}{% endmacro %}{{ f(messages | length) }}",
    ],
)
def test_a_slow_template_is_stopped(template, monkeypatch):
    clock = itertools.count(step=limits.TEMPLATE_SECONDS / 1000)
    monkeypatch.setattr(sandbox.time, "thread_time", lambda: next(clock))
    assert chat(template, HELLO * 5) == []
    with pytest.raises(ValueError, match=f"takes more than {limits.TEMPLATE_SECONDS} s"):
        chat(template, HELLO * 50)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ note }}{% endfor %}",
        "{% set unused %}{% for m in messages %}{{ note }}{% endfor %}{% endset %}",
        "{% set all = namespace(text='') %}{% for m in messages %}{% set all.text = all.text ~ note %}{% endfor %}",
        "{{ ('a' * size | default(0)) | length }}",
        "{{ nested | default(0) | tojson(indent=4) | length }}",
    ],
)
def test_a_template_cannot_multiply_its_input_without_bound(template, monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_CHARACTERS", 10_000)
    nested = [0] * 100
    for _ in range(30):
        nested = [nested]
    with pytest.raises(ValueError, match=r"prompt is too long: .* more than 10000 characters"):
        chat(template, HELLO * 100, {"note": "a" * 200, "size": 10**12, "nested": nested})


@pytest.mark.parametrize("name", ["messages", "tools", "bos_token", "eos_token", "raise_exception"])
def test_variables_cannot_replace_what_the_template_is_given(name):
    with pytest.raises(ValueError, match=f"chat_template_kwargs cannot set {name}"):
        chat("a", variables={name: "b"})
