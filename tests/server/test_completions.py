"""/v1/completions and the small routes, through OpenAI's client."""

import json
import re

import openai
import pytest
import torch

from ..engine.tiny import BOS, EOS, VOCABULARY, oracle, oracle_scores, random_ids
from .process import COMPLETIONS

pytestmark = pytest.mark.xdist_group("server")


@pytest.fixture
def complete(server):
    def call(prompt="hello", *, stream=False, **fields):
        return server.client.completions.create(model="any", prompt=prompt, stream=stream, extra_body=fields)

    return call


def byte_token(char):
    return 3 + ord(char)


def test_an_answer_has_the_published_form(complete):
    answer = complete(ignore_eos=True)
    openai.types.Completion.model_validate(answer.to_dict())
    assert (answer.object, answer.choices[0].finish_reason) == ("text_completion", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (6, 16, 22)


def test_events_are_framed_as_published(server):
    body = {"prompt": "a", "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    response = server.http.post(COMPLETIONS, json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert re.fullmatch(r"(data: \{.*\}\n\n)+data: \[DONE\]\n\n", response.text)
    *events, totals = (json.loads(line[6:]) for line in response.text.split("\n\n")[:-2])
    assert {(event["id"], event["usage"]) for event in events} == {(totals["id"], None)}
    assert [event["choices"][0]["finish_reason"] for event in events] == [None] * (len(events) - 1) + ["length"]
    assert (totals["choices"], totals["usage"]["completion_tokens"]) == ([], 16)


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_joins_to_the_whole_answer(complete, echo):
    fields = {"prompt": ["one two", "é"], "n": 2, "seed": 3, "max_tokens": 30, "logprobs": 2, "echo": echo}
    pieces = [event.choices[0] for event in complete(stream=True, **fields)]
    choices = complete(**fields).choices
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    for choice in choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        for name, whole in choice.logprobs.to_dict().items():
            assert [item for piece in own for item in getattr(piece.logprobs, name)] == whole


def test_an_emoji_split_over_tokens_streams_whole(complete):
    events = complete(stream=True, guided_choice=[" a 🙂 b"], max_tokens=30)
    texts = [event.choices[0].text for event in events]
    assert "".join(texts) == " a 🙂 b"


@pytest.mark.parametrize(
    ("stop", "text"), [("two three", "one "), (["zzz", "wo t"], "one t"), ("three four", "one two three")]
)
def test_a_stop_string_is_never_sent_and_a_partial_one_is(complete, stop, text):
    fields = {"guided_choice": ["one two three"], "stop": stop, "max_tokens": 30}
    assert "".join(event.choices[0].text for event in complete(stream=True, **fields)) == text
    assert [(choice.text, choice.finish_reason) for choice in complete(**fields).choices] == [(text, "stop")]


def test_a_partial_stop_string_is_flushed_at_the_length_limit(complete):
    events = complete(stream=True, logit_bias={byte_token("x"): 100}, stop="xxxy", max_tokens=2)
    assert [(event.choices[0].text, event.choices[0].finish_reason) for event in events] == [("xx", "length")]


def test_a_seed_repeats_and_samples_differ(complete):
    def texts(seed):
        return [choice.text for choice in complete(seed=seed, n=3, ignore_eos=True).choices]

    assert texts(1) == texts(1)
    assert len({*texts(1), *texts(2), *texts(-1), *texts(-1)}) == 12


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_can_make_sampling_greedy(complete, narrow):
    assert complete(**narrow).choices[0].text == complete(temperature=0, top_k=-1).choices[0].text


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": -2}, {"frequency_penalty": 2}, {"repetition_penalty": 5}, {"repeat_penalty": 5}]
)
def test_each_penalty_changes_the_output(complete, penalty):
    fields = {"temperature": 0, "max_tokens": 100, "ignore_eos": True}
    assert complete(**fields, **penalty).choices[0].text != complete(**fields).choices[0].text


def test_bias_and_the_ways_to_stop(complete):
    def length(token, **fields):
        return complete(logit_bias={token: 100}, **fields).usage.completion_tokens

    assert complete(logit_bias={byte_token("x"): 100}, max_tokens=3).choices[0].text == "xxx"
    assert [length(EOS), length(EOS, min_tokens=5), length(EOS, ignore_eos=True)] == [1, 6, 16]
    assert length(50, stop_token_ids=[50]) == 1


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_token_ids_as_transformers_does(complete, checkpoint, max_tokens):
    prompts, reference = [random_ids(40), random_ids(7, seed=1)], oracle(checkpoint)
    answer = complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0, seed=1234)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        layout = choice.logprobs
        assert {len(column) for column in layout.to_dict().values()} == {len(prompt) + max_tokens}
        assert (layout.token_logprobs[0], layout.top_logprobs[0]) == (None, None)
        scores = torch.tensor(layout.token_logprobs[1 : len(prompt)])
        torch.testing.assert_close(scores, oracle_scores(reference, prompt), atol=0.02, rtol=0)
        if max_tokens:
            assert layout.token_logprobs[-1] == max(layout.top_logprobs[-1].values())


def test_offsets_point_into_the_text(complete):
    [choice] = complete("a é b", echo=True, logprobs=0, logit_bias={byte_token("x"): 100}, max_tokens=2).choices
    assert choice.text == "a é bxx"
    assert choice.logprobs.tokens == ["<s>", " a", " ", r"bytes:\xc3", r"bytes:\xa9", " b", "x", "x"]
    assert choice.logprobs.text_offset == [0, 0, 1, 2, 3, 3, 5, 6]
    assert choice.logprobs.top_logprobs[-1] == {"x": choice.logprobs.token_logprobs[-1]}


def test_filtered_tokens_keep_finite_scores_and_a_prompt_counts_once(complete):
    answer = complete(top_k=1, logprobs=5, n=3, max_tokens=2, ignore_eos=True)
    for choice in answer.choices:
        assert [len(best) for best in choice.logprobs.top_logprobs] == [5, 5]
        assert all(-50 < score < 0 for best in choice.logprobs.top_logprobs for score in best.values())
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (6, 6)


def test_usage_reports_a_cached_prefix(complete):
    first, second = (complete(random_ids(200, seed=77), max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert 128 <= second.prompt_tokens_details.cached_tokens < 200


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"guided_regex": r"[0-9]{3}-[a-c]"}, r"[0-9]{3}-[a-c]"),
        ({"structured_outputs": {"regex": "x+y"}, "logit_bias": {byte_token("y"): 50}}, "xy"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"json": {"enum": [7]}}}, "7"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"json_schema": {"type": "null"}}, "null"),
        ({"guided_grammar": 'start: "a" ("b" | "c")'}, "a[bc]"),
        ({"grammar": 'root ::= "a" [b-c]'}, "a[bc]"),
    ],
)
def test_the_constraints_of_other_servers(complete, constraint, pattern):
    assert re.fullmatch(pattern, complete(**constraint).choices[0].text)


def test_models(server, checkpoint):
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == (str(checkpoint), 1024)
    assert server.client.models.retrieve(model.id) == model
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")


def test_tokenize_and_detokenize_in_both_shapes(server):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    vllm, llama = post("/tokenize", prompt="a b", return_token_strs=True), post("/tokenize", content="a b")
    assert vllm["tokens"] == [BOS, *llama["tokens"]] == post("/tokenize", content="a b", add_special=True)["tokens"]
    assert (vllm["count"], vllm["max_model_len"], vllm["token_strs"]) == (3, 1024, ["<s>", " a", " b"])
    assert [one["piece"] for one in post("/tokenize", content="é", with_pieces=True)["tokens"]] == [" ", [195], [169]]
    assert post("/detokenize", tokens=llama["tokens"]) == {"prompt": "a b", "content": "a b"}
    chat = post("/tokenize", messages=[{"role": "user", "content": "a"}])
    assert post("/detokenize", tokens=chat["tokens"])["prompt"] == "<s> user: a\nassistant:"
    assert "error" in post("/detokenize", tokens=[VOCABULARY])
    assert "error" in post("/tokenize")


def test_metrics_count_tokens_and_latencies(server, complete):
    names = ["prompt_tokens_total", "generated_tokens_total", "sequences_ended_total"]
    names += ["time_to_first_token_seconds_count", "time_per_output_token_seconds_count"]
    server.wait_until_idle()
    before = [server.metric(f"tokenmill_{name}") for name in names]
    complete(n=2, max_tokens=5, ignore_eos=True)
    after = [server.metric(f"tokenmill_{name}") for name in names]
    assert [new - old for old, new in zip(before, after, strict=True)] == [6, 10, 2, 1, 2]
