"""Several models in one server, adapters, embeddings, reranking, fill-in-the-middle and the log."""

import asyncio
import re
import subprocess
import sys
import weakref
from dataclasses import replace

import httpx
import openai
import pytest

from tokenmill import LLM, SamplingParams
from tokenmill.engine import setup
from tokenmill.engine.config import EngineConfig
from tokenmill.server import Settings, offers_of
from tokenmill.server.errors import ApiError
from tokenmill.server.model_pool import ModelPool

from .process import CHAT, COMPLETIONS, HELLO, wait_until

pytestmark = pytest.mark.xdist_group("many")

TEXTS = ["a cat", "two dogs", "the fox"]


def test_embeddings_as_base64_and_as_floats(many, offered):
    llm = LLM(offered / "embedder")
    for options in ({}, {"encoding_format": "float"}, {"dimensions": 8}):
        answer = many.client.embeddings.create(model="embedder", input=TEXTS, **options)
        assert [one.embedding for one in answer.data] == llm.embed(TEXTS, dimensions=options.get("dimensions")).tolist()
    assert answer.usage.prompt_tokens == sum(len(text.replace(" ", "")) + 2 for text in TEXTS)
    assert len(many.client.embeddings.create(model="", input=["a"] * 2048).data) == 2048


def test_reranking(many, offered):
    scores = LLM(offered / "reranker").rerank("cats", TEXTS).tolist()
    body = {"model": "reranker", "query": "cats", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 2}
    results = many.http.post("/v1/rerank", json=body).json()["results"]
    assert [(one["relevance_score"], one["document"]["text"]) for one in results] == sorted(
        zip(scores, TEXTS, strict=True)
    )[:0:-1]
    assert [TEXTS[one["index"]] for one in results] == [one["document"]["text"] for one in results]


def test_a_request_names_an_adapter_as_its_model(many, offered):
    llm = LLM(offered / "chat", lora={"tuned": offered / "tuned"})
    for name, lora in (("tuned", "tuned"), ("chat", None)):
        answer = many.client.completions.create(model=name, prompt="abc", temperature=0, logprobs=0)
        [expected] = llm.generate("abc", SamplingParams(max_tokens=16, temperature=0, logprobs=True), lora=lora)
        assert (answer.model, answer.choices[0].logprobs.token_logprobs) == (name, expected.logprobs)


def test_a_request_names_only_what_is_offered(many, offered):
    for name in (str(offered / "chat"), "HuggingFaceTB/SmolLM2-135M-Instruct", "tune"):
        with pytest.raises(openai.NotFoundError, match="does not exist; this server has"):
            many.client.chat.completions.create(model=name, messages=HELLO)
    with pytest.raises(openai.BadRequestError, match="this model embeds texts"):
        many.client.chat.completions.create(model="embedder", messages=HELLO)


def test_fill_in_the_middle_keeps_markers_in_the_code_as_text(many, offered):
    many.script.say("b<fim_suffix>c", "")
    assert many.client.completions.create(model="chat", prompt="a(", suffix=")").choices[0].text == "b"
    assert many.script.prompt.replace(" ", "") == "<s><fim_prefix>a(<fim_suffix>)<fim_middle>"
    body = {"model": "chat", "prompt": "<fim_middle>", "suffix": "</s>"}
    assert many.http.post(COMPLETIONS, json=body).json()["usage"]["prompt_tokens"] > 4 + len("<fim_middle></s>")


def test_the_log_has_counts_and_times_but_no_text(many):
    many.script.say("classified")
    many.http.get("/v1/models/confidential")
    many.http.get("/confidential?confidential")
    many.http.post(CHAT, json={"model": "confidential", "messages": HELLO})
    many.http.post(CHAT, json={"model": "tuned", "messages": [{"role": "user", "content": "confidential"}]})
    line = r'POST /v1/chat/completions 200 model="tuned" prompt=\d+ cached=\d+ output=11 first=[\d.]+s total=[\d.]+s\n'
    wait_until(lambda: re.search(line, many.log))
    assert "GET /v1/models/{name:path} 404" in many.log
    assert not re.search("confidential|classified|secret|/metrics", many.log)


def test_a_log_that_nobody_reads_does_not_stop_the_server(checkpoint):
    command = [sys.executable, "-m", "tokenmill", "serve", checkpoint, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, pipesize=4096) as process:
        try:
            url = next(found for line in process.stderr if (found := re.search(r"http://\S+", line)))[0]
            with httpx.Client(trust_env=False, timeout=60) as client:
                assert all(client.get(f"{url}/models").status_code == 200 for _ in range(300))
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.fixture
def pool_of(checkpoint, monkeypatch):
    """Makes a pool of the models a, b and c, in a memory that holds so many of them."""
    start, alive = setup.start, weakref.WeakSet()

    def make(room, **settings):
        def start_if_room(*arguments, **options):
            if len(alive) >= room:
                raise MemoryError("no room")
            loaded = start(*arguments, **options)
            alive.add(loaded.engine.runner.model)
            return loaded

        monkeypatch.setattr(setup, "start", start_if_room)
        offers = offers_of([str(checkpoint)] * 3, "abc", EngineConfig(threads=1))
        return ModelPool(offers, Settings(max_sequences=1, max_queue=0, **settings))

    return make


async def use(pool, name):
    async with pool.lease(pool.named(name)):
        return "".join(offer.name for offer in pool.loaded)


@pytest.mark.parametrize(("room", "settings"), [(2, {}), (3, {"max_models": 2})])
def test_the_least_recently_used_model_makes_room_and_is_freed(pool_of, room, settings):
    async def run(pool):
        return [await use(pool, name) for name in "bacb"]

    assert asyncio.run(run(pool_of(room, **settings))) == ["ab", "ba", "ac", "cb"]


def test_a_busy_model_ends_its_requests_and_then_gives_way(pool_of):
    async def run(pool):
        async with pool.lease(pool.named("a")):
            other = asyncio.create_task(use(pool, "b"))
            while pool.loaded:
                await asyncio.sleep(0.01)
            again = asyncio.create_task(use(pool, "a"))
            await asyncio.sleep(0.05)
            assert not other.done()
        return await other, await again

    first, second = asyncio.run(run(pool_of(1)))
    assert ("a" in first, second) == (False, "a")


def test_a_load_that_fails_is_an_error_of_its_requests_alone(pool_of):
    async def run(pool):
        offer = pool.named("b").offer
        good, offer.config = offer.config, replace(offer.config, max_context=10**6)
        with pytest.raises(ApiError, match="could not be loaded"):
            await use(pool, "b")
        pool.check_health()
        offer.config = good
        return await use(pool, "b")

    assert asyncio.run(run(pool_of(3))) == "ab"


def test_models_are_checked_before_any_is_loaded(checkpoint):
    settings = Settings(max_sequences=1, max_queue=0)
    with pytest.raises(FileNotFoundError, match="no folder"):
        ModelPool(offers_of([str(checkpoint), "./no/such"], "ab", EngineConfig()), settings)
    with pytest.raises(ValueError, match="are named a"):
        ModelPool(offers_of(["x", "y"], "aa", EngineConfig()), settings)
    with pytest.raises(ValueError, match="must be given as often"):
        offers_of(["x", "y"], "a", EngineConfig())


def test_a_chat_template_from_a_file(checkpoint, tmp_path):
    (file := tmp_path / "chat.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}", "utf-16")
    llm = LLM(checkpoint, chat_template=file)
    assert llm.detokenize(llm.chat(HELLO, SamplingParams(max_tokens=0))[0].prompt_token_ids) == "[hello]"
    file.write_text("{% for")
    for template, message in ((file, "template"), ("{{ messages }}", "must be a file")):
        with pytest.raises((ValueError, OSError), match=message):
            LLM(checkpoint, chat_template=template)
