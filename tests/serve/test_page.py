"""The chat page, in headless Chromium."""

import re
import time

import pytest
from browser import chromium
from playwright.sync_api import expect
from scripted import endless_model, script, text_model

HOSTILE = (
    "<script>document.title='broken'</script><img src=x onerror=\"document.title='broken'\"> &amp; 東京" + "w" * 90
)
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """The test fails on a script's error, a request to another server, or text that became an element."""
    page, errors, asked = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: asked.append(request.url))

    def opened(url, width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(str(url).removesuffix("/").removesuffix("v1"))
        return page

    yield opened
    assert errors == [] and all(url.startswith(page.url) for url in asked)
    assert (page.title(), page.locator("main img, main script").count()) == ("tiny", 0)
    assert page.evaluate("[document.documentElement, log].every(box => box.scrollWidth <= box.clientWidth)")
    page.close()


def send(page, text):
    """Returns the body of the request."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/completions") as request:
        page.keyboard.press("Enter")
    return request.value.post_data_json


def slow_down(runtime, monkeypatch):
    step = runtime.backend.step
    monkeypatch.setattr(runtime.backend, "step", lambda chunks: (time.sleep(0.02), step(chunks))[1])


@pytest.mark.parametrize("width", [1280, 390])
def test_send_stream_stop_and_send_again(inside, visit, monkeypatch, width):
    runtime, client = inside(model=text_model("byte level"))
    page = visit(client.base_url, width)
    slow_down(runtime, monkeypatch)
    script(runtime, monkeypatch, "A heron mends the river. " * 150)
    assert send(page, "Go on")["messages"] == [{"role": "user", "content": "Go on"}]
    expect(page.locator(".assistant .text")).to_contain_text("river. A heron")
    (running,) = runtime.scheduler.running
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_contain_text(re.compile(r"\d tokens a second, stopped"))

    script(runtime, monkeypatch, HOSTILE)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    body, partial = send(page, HOSTILE), page.locator(".assistant .text").first.text_content()
    assert [each["content"] for each in body["messages"]] == ["Be brief.", "Go on", partial, HOSTILE]
    assert body["temperature"] == 0 and "top_p" not in body
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport()
    assert page.locator(".text").all_text_contents()[2:] == [HOSTILE] * 2
    assert running.finish_reason == "cancelled"


@pytest.mark.parametrize(
    ("routing", "finding", "detail"),
    [
        ("dense", "No router", "layer 2: ran"),
        ("both", "routed layers.*plan of", "skipped"),
        ("moe", "experts", "experts"),
    ],
)
def test_the_switch_shows_the_routing(inside, visit, monkeypatch, routing, finding, detail):
    runtime, client = inside(model=text_model("sentencepiece", routing=routing), cached_prefixes=2)
    page = visit(client.base_url, 390)
    script(runtime, monkeypatch, HOSTILE[:70])
    for _ in range(2):  # the second turn starts from the prefix cache
        send(page, "Hello")
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    routes = page.locator(".routes").last
    expect(routes).to_be_hidden()
    page.get_by_role("switch").check()
    assert routes.locator(".tokens").inner_text() == HOSTILE[:70]
    expect(routes.locator(".note")).to_contain_text(re.compile(finding))
    details = "spans => spans.map(span => (span.click(), span.closest('.routes').lastChild.textContent)).join()"
    assert detail in routes.locator(".tokens span").evaluate_all(details)
    page.get_by_role("button", name="New chat").click()
    assert len(send(page, "Again")["messages"]) == 1


def test_a_model_with_no_chat_template_continues_the_text(inside, visit, trained):
    page = visit(inside(model=trained)[1].base_url)
    expect(page.get_by_role("log")).to_have_attribute("data-hint", re.compile("no chat template"))
    assert send(page, "The miller")["prompt"] == "The miller"
    expect(page.locator(".routes")).to_be_attached()
    assert page.locator(".assistant .text").text_content()


def test_it_asks_for_the_key_and_outlives_the_server(launch, visit):
    with launch("--threads", "1", model=endless_model(), BYPATH_API_KEY="sesame") as (_, url):
        page = visit(url, 390)
        for key, message in (("wrong", "needs its API key"), ("sesame", "refused")):
            expect(page.get_by_role("alert")).to_contain_text(message)
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.get_by_label("API key")).to_be_hidden()
        send(page, "🏮" * 60_000)
        expect(page.get_by_role("alert")).to_contain_text("context")

        send(page, "A heron")
        expect(page.locator(".assistant .text")).not_to_be_empty()
    expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
    expect(page.locator(".note")).to_contain_text("interrupted")
    send(page, "Still there?")
    expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
    expect(page.get_by_label("Message")).to_have_value("Still there?")
