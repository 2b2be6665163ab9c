"""The chat page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.xdist_group("many"), pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")]

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
HOSTILE = """<script>window.hacked = 1</script>

<img src=x onerror="window.hacked = 1"> <b>bold</b> <svg onload="window.hacked = 1">

[click](javascript:window.hacked=1) ![leak](/leak?secret) [fine](https://example.com)

```html"><img src=x>
<style>body { display: none }</style>
```"""

expect.set_options(timeout=60_000)  # which only turns a hang into a failure


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


def opened(context, server):
    """Returns the page, once it has asked for the key and got it."""
    page = context.new_page()
    page.goto(server.url)
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Model", exact=True).locator("option")).to_have_text(["chat", "tuned"])
    return page


@pytest.fixture
def page(browser, many):
    with browser.new_context() as context:
        urls, errors = [], []
        context.on("request", lambda request: urls.append(request.url))
        context.on("weberror", lambda error: errors.append(error.error))
        yield opened(context, many)
    assert not errors
    assert all(url.startswith(many.url) and "leak" not in url and not url.endswith("/x") for url in urls)


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def last_reply(page):
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible()
    return page.locator(".assistant").last


def test_markdown_reasoning_and_speed(many, page):
    many.script.say("<think>Let me see.</think>It is **so**:\n\n```python\nx = 1 < 2\n```\n\n|a|\n|-|\n|b|")
    send(page, "Why?")
    reply = last_reply(page)
    expect(reply.locator("strong")).to_have_text("so")
    expect(reply.locator("pre")).to_have_text("x = 1 < 2")
    expect(reply.locator("td")).to_have_text("b")
    expect(reply.locator("footer")).to_contain_text("tokens/s")
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Reasoning").press("Enter")
    expect(reply.get_by_text("Let me see.")).to_be_visible()


def test_html_and_scripts_stay_text(many, page):
    many.script.say(f"<think>{HOSTILE}</think>{HOSTILE}")
    send(page, HOSTILE)
    for _ in range(2):  # the second time, from the browser's storage
        content = last_reply(page).locator(".content")
        for text in ("<script>window.hacked = 1</script>", "<b>bold</b>", "<style>body"):
            expect(content).to_contain_text(text)
        assert page.locator("body :is(script, img, svg, style, b)").count() == 0
        assert [link.get_attribute("href") for link in content.locator("a").all()] == [
            None,
            None,
            "https://example.com",
        ]
        content.get_by_text("click").click()
        assert page.evaluate("window.hacked") is None
        page.reload()


def test_settings_the_model_and_regenerating(many, page):
    many.script.say("First answer", "Second answer")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief")
    page.get_by_label("Most tokens").fill("6")
    page.get_by_label("Theme").select_option("dark")
    page.keyboard.press("Escape")
    page.get_by_label("Model", exact=True).select_option("tuned")
    send(page, "Hi")
    expect(last_reply(page).locator("footer")).to_contain_text("tuned")
    page.get_by_role("button", name="Regenerate").click()
    expect(page.locator(".content")).to_have_text(["Second"])
    assert many.script.prompt.endswith("system: Be brief\nuser: Hi\nassistant:")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 25, 27)")


def test_escape_stops_a_reply_and_keeps_it(many, page):
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | {"n": 64}))
    many.script.say(*["word " * 800] * 64)
    send(page, "Go")
    expect(page.locator(".content")).to_contain_text("w")
    page.keyboard.press("Escape")
    expect(last_reply(page).locator("footer")).to_contain_text("stopped")
    many.wait_until_idle()


def test_a_refused_message_goes_back_into_the_box(page):
    send(page, "1," * 5000)
    expect(page.get_by_role("alert")).to_contain_text("too long")
    expect(page.get_by_label("Message", exact=True)).to_have_value("1," * 5000)


def test_conversations_stay_in_the_browser_on_a_phone(browser, many):
    many.script.say("A" * 300 + "\n```\n" + "b" * 300, "Second")
    with browser.new_context(viewport={"width": 360, "height": 640}, is_mobile=True, has_touch=True) as context:
        page = opened(context, many)
        for question in ("One", "Two"):
            page.get_by_label("Message", exact=True).fill(question)
            page.get_by_role("button", name="Send").tap()
            last_reply(page)
            assert page.evaluate("scroller.scrollWidth") <= 360
            page.get_by_role("button", name="Chats").tap()
            expect(page.get_by_role("button", name=question, exact=True)).to_be_visible()
            page.get_by_role("button", name="New chat").tap()
        page.reload()
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Chats").tap()
        page.get_by_role("button", name="Delete One").tap()
        expect(page.locator("#conversations li")).to_have_count(1)
        page.get_by_role("button", name="Two", exact=True).tap()
        expect(page.locator(".content")).to_have_text("Second")
