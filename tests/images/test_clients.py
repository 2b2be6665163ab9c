"""Images through the four APIs, the chat page and the commands."""

import json

import anthropic
import ollama
import openai
import pytest
from playwright.sync_api import expect

from tokenmill import LLM, SamplingParams
from tokenmill.cli import chat, text

from ..engine.test_cli import python, run
from ..server.process import serving
from ..server.test_page import CHROMIUM, browser, last_reply, send
from .pictures import TALL, WIDE, asking, data_url, in_base64, noise, saved

__all__ = ["browser"]
pytestmark = pytest.mark.xdist_group("seeing")

FAMILY = "qwen2_5_vl"
GREEDY = SamplingParams(max_tokens=8, temperature=0)


@pytest.fixture(scope="module")
def server(seeing):
    with serving(seeing(FAMILY), "--served-model-name", "m") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def llm(seeing):
    return LLM(seeing(FAMILY))


def by_chat(server, image, **fields):
    content = [{"type": "image_url", "image_url": {"url": data_url(image)}}, {"type": "text", "text": "what?"}]
    reply = server.client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": content}], max_tokens=8, temperature=0, **fields
    )
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def by_responses(server, image, **fields):
    content = [{"type": "input_image", "image_url": data_url(image)}, {"type": "input_text", "text": "what?"}]
    reply = server.client.responses.create(
        model="m", input=[{"role": "user", "content": content}], max_output_tokens=8, temperature=0, **fields
    )
    return reply.output_text, reply.usage.input_tokens


def by_messages(server, image, **fields):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(image)}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "what?"}]}]
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.url, api_key="any", max_retries=0, http_client=transport) as client:
        reply = client.messages.create(
            model="m", messages=messages, max_tokens=8, extra_body={"temperature": 0}, **fields
        )
        return reply.content[0].text, client.messages.count_tokens(model="m", messages=messages).input_tokens


def by_ollama(server, image, **fields):
    messages = [{"role": "user", "content": "what?", "images": [in_base64(image)]}]
    client = ollama.Client(server.url, trust_env=False)
    reply = client.chat("m", messages, options={"num_predict": 8, "temperature": 0}, **fields)
    reply = next(reply) if fields else reply
    assert "vision" in client.show("m").capabilities
    return reply.message.content, reply.prompt_eval_count


APIS = {
    by_chat: "messages[0].content[0]",
    by_responses: "input[0].content[0]",
    by_messages: "messages[0].content[0]",
    by_ollama: "messages[0].images[0]",
}


@pytest.mark.parametrize("ask", APIS)
def test_each_api_gives_the_answer_of_llm_chat(server, llm, ask):
    answers = [ask(server, picture) for picture in (WIDE, TALL)]
    expected = llm.chat([asking(picture, "what?") for picture in (WIDE, TALL)], GREEDY)
    assert answers == [(out.content, len(out.prompt_token_ids)) for out in expected]


@pytest.mark.parametrize("ask", APIS)
def test_a_bad_image_is_refused_before_a_stream_begins(server, ask):
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError, ollama.ResponseError)) as caught:
        ask(server, saved(WIDE)[:200], stream=True)
    assert caught.value.status_code == 400
    assert f"the image {APIS[ask]} cannot be used: it is truncated" in str(caught.value)


def test_the_server_reads_no_file(server, tmp_path):
    WIDE.save(file := tmp_path / "private.png")
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in (str(file), file.as_uri())]
    parts += [{"type": "image", "image": str(file)}, {"type": "image_url", "image_url": {}, "path": str(file)}]
    for part in parts:
        body = {"model": "m", "messages": [{"role": "user", "content": [part]}]}
        assert server.http.post("/v1/chat/completions", json=body).status_code == 400


def test_an_image_after_ollamas_context(server, llm):
    client = ollama.Client(server.url, trust_env=False)
    first = client.generate("m", "hello", options={"num_predict": 3, "temperature": 0})
    options = {"num_predict": 8, "temperature": 0}
    replies = [
        client.generate("m", "?", images=[saved(noise(90, 170, seed))], context=first.context, options=options)
        for seed in (1, 2)
    ]
    asked = min(len(reply.context) - reply.eval_count for reply in replies)  # a reply may end early
    assert asked > len(first.context)
    assert replies[0].context[:asked] == replies[1].context[:asked]
    assert replies[0].context != replies[1].context


DELIVER = """async ([kind, bytes]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(bytes)], "shot.png", { type: "image/png" }));
    const event = kind === "paste"
        ? new ClipboardEvent(kind, { clipboardData: transfer, bubbles: true })
        : new DragEvent(kind, { dataTransfer: transfer, bubbles: true });
    document.getElementById("draft").dispatchEvent(event);
}"""


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_the_page_takes_pasted_dropped_and_picked_images(server, browser):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Most tokens").fill("4")
        page.get_by_label("Temperature").fill("0")  # a sampled reply may end early
        page.keyboard.press("Enter")
        page.evaluate(DELIVER, ["drop", list(b"not a picture")])
        expect(page.get_by_role("alert")).to_contain_text("shot.png is not an image")
        for kind, picture in (("paste", WIDE), ("drop", TALL), ("drop", WIDE)):
            page.evaluate(DELIVER, [kind, list(saved(picture))])
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add an image").click()
        chooser.value.set_files(
            {"name": "large.bmp", "mimeType": "image/bmp", "buffer": saved(noise(400, 4096), "BMP")}
        )
        expect(page.locator("#attachments img")).to_have_count(4)
        page.get_by_role("button", name="Remove image 3").click()
        with page.expect_request("**/chat/completions") as request:
            send(page, "what?")
        expect(last_reply(page)).to_contain_text("4 tokens")
        *images, question = request.value.post_data_json["messages"][0]["content"]
        assert [part["image_url"]["url"] for part in images[:2]] == [data_url(WIDE), data_url(TALL)]
        assert question == {"type": "text", "text": "what?"}
        expect(page.locator("#conversations li")).to_have_count(1)
        page.reload()
        expect(page.locator(".user img").last).to_have_js_property("naturalWidth", 2048)
        expect(page.locator("#attachments")).to_be_hidden()


def test_generate_takes_images(seeing, llm, tmp_path):
    WIDE.save(file := tmp_path / "wide.png")
    options = "generate", "what?", "--model", seeing(FAMILY), "--max-tokens", 8, "--temperature", 0
    assert run(*options, "--image", file).stdout == llm.chat(asking(WIDE, "what?"), GREEDY)[0].text + "\n"
    file.write_text("no picture")
    assert f"the image {file} cannot be used" in python("-m", "tokenmill", *options, "--image", file).stderr


def test_the_terminal_chat_shows_an_image_with_the_next_message_and_saves_it(llm, tmp_path, capsys):
    WIDE.save(file := tmp_path / "my picture.png")
    conversation = chat.Conversation(text.Session(llm, GREEDY, llm._loaded.chat, None), None)
    conversation.image(f"'{file}'")
    conversation.ask("what?")
    conversation.save(str(kept := tmp_path / "saved.json"))
    file.unlink()
    conversation.load(str(kept))
    conversation.retry("")
    assert capsys.readouterr().out == (llm.chat(asking(WIDE, "what?"), GREEDY)[0].text + "\n") * 2
    conversation.ask("and?")
    conversation.save(str(longer := tmp_path / "longer.json"))
    assert json.loads(longer.read_text())[2] == {"role": "user", "content": "and?"}
