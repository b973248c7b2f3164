"""The chat page, in headless Chromium: against a real server, and against streams that a test writes."""

import json
import re
import time

import pytest
from browser import SCREENS, chromium, screenshot
from playwright.sync_api import expect
from scripted import endless_model, script, text_model

from bypath.serve.page import page_response

HOSTILE = (
    "<script>document.title='broken'</script><img src=x onerror=\"document.title='broken'\"> &amp; 東京" + "w" * 90
)
CODE = "def area(side):\n    return side ** 2  # <b>not bold</b>, and a line that is far too long for a phone's screen"
MARKDOWN = f"""## Squares
The **area** of a square is *simple*: see `area` or [the notes](https://example.com/notes).

1. Measure a side.
   - Use a ruler.
2. Square it:
   ```python
   {CODE.replace(chr(10), chr(10) + "   ")}
   ```

| Side | Area |
|---|--:|
| 12 | 144 |

> Units are squared too."""
# In place of the network: it keeps each request's body, and lets the test write the stream.
FAKE_FETCH = """
window.fake = {model: "tiny", isDown: false, bodies: []};
window.fetch = async (path, {body, signal}) => {
  if (fake.isDown) throw new TypeError("Failed to fetch");
  if (!body) return Response.json({data: [{id: fake.model, has_chat_template: true, limits: {context: 100}}]});
  fake.bodies.push(JSON.parse(body));
  const text = new ReadableStream({start: stream => fake.stream = stream}), stream = fake.stream;
  signal.onabort = () => stream.error(signal.reason);
  return new Response(text.pipeThrough(new TextEncoderStream()));
};
"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """The test fails on a script's error, a request to another server, overflow, or text that became an element."""
    page, errors, asked = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: asked.append(request.url))
    yield page
    assert errors == [] and all(url.startswith(page.url) for url in asked)
    assert page.title() != "broken" and page.locator("main img, main script").count() == 0
    assert page.evaluate("[document.documentElement, log].every(box => box.scrollWidth <= box.clientWidth)")
    page.close()


def visit(page, url, width=1280, scheme="light"):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.goto(str(url).removesuffix("/").removesuffix("v1"))


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def exchange(page, text):
    """Send to a real server, and wait for the answer. Returns the body of the first request."""
    with page.expect_request("**/completions") as request:
        send(page, text)
    expect(button(page, "Send")).to_be_visible()
    return request.value.post_data_json


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def tab_to(page, target, key="Shift+Tab"):
    for _ in range(20):
        page.keyboard.press(key)
        if target.evaluate("node => node === document.activeElement"):
            return
    pytest.fail(f"The keyboard does not reach {target}.")


def contents(body):
    return [message["content"] for message in body["messages"]]


class FakeServer:
    def __init__(self, page):
        self.page, response = page, page_response()
        page.add_init_script(FAKE_FETCH)
        page.route("**/*", lambda route: route.fulfill(body=response.body, headers=dict(response.headers)))
        visit(page, "http://localhost/")  # the route answers this, so no socket is opened

    def request(self):
        """The body of the page's next request."""
        waiting = "async () => { while (!fake.bodies.length) await new Promise(go => setTimeout(go, 5)); }"
        self.page.evaluate(f"Promise.race([({waiting})(), new Promise(go => setTimeout(go, 30000))])")
        return self.page.evaluate("fake.bodies.shift()")

    def write(self, text):
        self.page.evaluate("text => fake.stream.enqueue(text)", text)

    def delta(self, **delta):
        self.write(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n")

    def finish(self, reason="stop", total_tokens=10):
        usage = {"completion_tokens": 5, "total_tokens": total_tokens}
        chunks = [{"choices": [{"delta": {}, "finish_reason": reason}]}, {"choices": [], "usage": usage}]
        self.write("".join(f"data: {each}\n\n" for each in [*map(json.dumps, chunks), "[DONE]"]))
        expect(button(self.page, "Send")).to_be_visible()

    def answer(self, text, *ending):
        body = self.request()
        self.delta(content=text)
        self.finish(*ending)
        return body

    def exchange(self, question, text, *ending):
        send(self.page, question)
        return self.answer(text, *ending)


@pytest.fixture
def server(page):
    return FakeServer(page)


def test_send_stream_stop_and_send_again(inside, page, monkeypatch):
    runtime, client = inside(model=text_model("byte level"))
    visit(page, client.base_url, 360)
    step = runtime.backend.step
    with monkeypatch.context() as slowed:
        slowed.setattr(runtime.backend, "step", lambda chunks: (time.sleep(0.02), step(chunks))[1])
        script(runtime, slowed, "A heron mends the river. " * 150)
        send(page, "Go on")
        expect(page.locator(".assistant .text")).to_contain_text("river. A heron")
        (running,) = runtime.scheduler.running
        button(page, "Stop").click()
        expect(page.locator(".note")).to_contain_text(re.compile(r"\d tokens a second, stopped"))

    script(runtime, monkeypatch, HOSTILE)
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    body, partial = exchange(page, HOSTILE), page.locator(".assistant .text").first.text_content()
    assert contents(body) == ["Be brief.", "Go on", partial, HOSTILE]
    assert body["temperature"] == 0 and "top_p" not in body and "reasoning_effort" not in body
    expect(button(page, "Send")).to_be_in_viewport()
    assert page.locator(".text").all_text_contents()[2:] == [HOSTILE] * 2
    assert running.finish_reason == "cancelled"


@pytest.mark.parametrize(("width", "scheme"), SCREENS)
def test_a_chat_by_keyboard(page, server, width, scheme):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("Area?\n")
    server.request()
    server.write(": keep-alive\n\n")
    server.delta(reasoning_content="They mean a square.")
    reasoning = page.get_by_text("They mean a square.")
    expect(reasoning).to_be_visible()
    server.delta(content=MARKDOWN)
    server.finish()
    expect(reasoning).to_be_hidden()

    tab_to(page, page.get_by_title("Copy the code"))
    page.keyboard.press("Enter")
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    tab_to(page, page.locator(".reasoning summary"))
    page.keyboard.press("Enter")
    expect(reasoning).to_be_visible()
    screenshot(page, f"chat-{width}-{scheme}")
    assert page.evaluate("log.scrollWidth <= log.clientWidth")

    tab_to(page, page.get_by_label("Message"), "Tab")
    page.keyboard.type("More\n")
    earlier = {"role": "assistant", "content": MARKDOWN, "reasoning_content": "They mean a square."}
    assert server.answer("First try")["messages"][1] == earlier
    tab_to(page, button(page, "Retry"))
    page.keyboard.press("Enter")
    assert contents(server.answer("Second try")) == ["Area?", MARKDOWN, "More"]
    expect(page.get_by_text("First try")).to_have_count(0)

    tab_to(page, button(page, "Edit").first)
    page.keyboard.press("Enter")
    page.keyboard.press("End")
    page.keyboard.type(" Of a circle.\n")
    assert contents(server.request()) == ["Area? Of a circle."]
    server.delta(content="Pi")
    expect(page.locator(".text")).to_have_text(["Area? Of a circle.", "Pi"])
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_contain_text("stopped")


RENDERED = {
    "**a *b***, ***c***, ~~d~~": "<p><strong>a <em>b</em></strong>, <em><strong>c</strong></em>, <del>d</del></p>",
    "*a **b** `c*` d*": "<p><em>a <strong>b</strong> <code>c*</code> d</em></p>",
    "snake_case_name, __init__, 2*3*4, a * b": "<p>snake_case_name, __init__, 2*3*4, a * b</p>",
    r"\*a\* \(x_1 * y_2\) **open": r"<p>*a* \(x_1 * y_2\) **open</p>",
    "# A\n---\n> b\n> - c": "<h2>A</h2><hr><blockquote><p>b</p><ul><li><p>c</p></li></ul></blockquote>",
    "3. a\n  - b\n\n4. c": '<ol><li value="3"><p>a</p><ul><li><p>b</p></li></ul></li><li value="4"><p>c</p></li></ol>',
    "a | b\n-|-\n`c\\|d` | e": (
        "<div><table><tr><th>a</th><th>b</th></tr><tr><td><code>c|d</code></td><td>e</td></tr></table></div>"
    ),
    "````md\n```\n*a*": "<div><div><span>md</span><button>Copy</button></div><pre><code>```\n*a*</code></pre></div>",
    "(https://a.example/b_(c)).": '<p>(<a href="https://a.example/b_(c)">https://a.example/b_(c)</a>).</p>',
    "![cat](https://a.example/c.png)": '<p><a href="https://a.example/c.png">Image: cat</a></p>',
    "[a](javascript:alert(1)) [b](data:,x) [c](/x)": "<p>[a](javascript:alert(1)) [b](data:,x) [c](/x)</p>",
    "<b>a</b> &lt;": "<p>&lt;b&gt;a&lt;/b&gt; &amp;lt;</p>",
}


def test_markdown_is_the_same_whole_and_streamed(page, server):
    draw = """text => [text.length, 1].map(from => {
      const box = element("div");
      for (let end = from; end <= text.length; end++) drawMarkdown(box, text.slice(0, end));
      return box.innerHTML.replace(/ (class|title|target|rel|type)="[^"]*"/g, "");
    })"""
    assert {text: page.evaluate(draw, text) for text in RENDERED} == {
        text: [html] * 2 for text, html in RENDERED.items()
    }
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("log.innerHTML = '<b>a</b>'")


def test_a_model_that_repeats_itself_does_not_hang_the_page(page, server):
    timed = """unit => {
      const start = performance.now();
      drawMarkdown(element("div"), unit.repeat(10000) + "end");
      return performance.now() - start;
    }"""
    for unit in ("> ", "- ", "*a ", "[a](", "`` ` ", "\\(", "|", " ", "http://"):
        assert page.evaluate(timed, unit) < 2000, unit


def test_the_second_click_of_a_double_click_does_nothing(page, server):
    page.get_by_label("Message").fill("One")
    button(page, "Send").dblclick()
    server.request()
    server.delta(content="Still going")
    expect(page.get_by_text("Still going")).to_be_visible()
    page.get_by_label("Message").fill("A draft")
    page.wait_for_timeout(400)  # or this would be a third click
    button(page, "Stop").dblclick(delay=50)
    expect(page.locator(".note")).to_contain_text("stopped")
    expect(page.get_by_label("Message")).to_have_value("A draft")


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(page, server):
    button(page, "Settings").click()
    page.get_by_label("Reasoning").select_option("Off")
    server.exchange("One", "**Uno**")
    send(page, "Two")
    server.request()
    server.delta(content="Do")
    expect(page.get_by_text("Do", exact=True)).to_be_visible()
    page.get_by_label("Message").fill("Three")
    page.reload()
    expect(page.locator(".text")).to_have_text(["One", "Uno", "Two", "Do"])
    expect(page.locator(".note").last).to_contain_text("interrupted")
    page.get_by_label("Message").press("Enter")
    body = server.request()
    assert (contents(body), body["reasoning_effort"]) == (["One", "**Uno**", "Two", "Do", "Three"], "none")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Three")

    button(page, "Edit").first.click()
    button(page, "Replace").click()
    server.request()
    page.reload()  # before the edit has any answer
    button(page, "New chat").click()
    button(page, "Bring back the last chat").click()
    expect(page.locator(".turn")).to_have_count(2)
    button(page, "New chat").click()
    page.reload()
    assert contents(server.exchange("Anew", "Yes")) == ["Anew"]


def test_a_lost_connection_loses_nothing_and_a_new_model_is_noticed(page, server):
    send(page, "One")
    server.request()
    server.delta(content="Half")
    expect(page.get_by_text("Half")).to_be_visible()
    page.evaluate("fake.isDown = true, fake.stream.error(new TypeError('network error'))")
    expect(page.get_by_role("alert")).to_contain_text("was lost. Press Retry")
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("was lost. Press Retry")
    button(page, "Edit").click()
    page.get_by_label("Edited text").fill("One, edited")
    button(page, "Replace").click()
    expect(page.get_by_role("alert")).to_contain_text("Press Replace")
    expect(page.get_by_label("Edited text")).to_have_value("One, edited")
    button(page, "Cancel").click()
    expect(page.locator(".text")).to_have_text(["One", "Half"])

    page.evaluate("fake.isDown = false")
    button(page, "Retry").click()
    assert contents(server.answer("Whole")) == ["One"]
    page.evaluate("fake.model = 'other'")
    server.exchange("Two", "Dos")
    expect(page.get_by_role("heading", level=1)).to_have_text("other")
    expect(page.locator(".divider")).to_have_text("From here on, the model is other.")


def test_a_token_limit_of_zero_is_not_sent(page, server):
    button(page, "Settings").click()
    page.get_by_label("Token limit").fill("0")
    button(page, "Settings").click()
    send(page, "One")
    expect(page.get_by_role("alert")).to_contain_text("Token limit")
    expect(page.get_by_label("Token limit")).to_be_focused()
    expect(page.get_by_label("Message")).to_have_value("One")
    page.get_by_label("Token limit").fill("5")
    assert server.exchange("One", "", "length")["max_tokens"] == 5
    expect(page.locator(".note")).to_have_text("5 tokens, cut at the token limit.")


def test_the_log_follows_until_the_reader_scrolls_up(page, server):
    send(page, "One")
    server.request()
    server.delta(content="Line\n\n" * 60)
    button(page, "Settings").click()
    server.delta(content="Line\n\n" * 60 + "Middle\n\n")
    expect(page.get_by_text("Middle")).to_be_in_viewport()
    page.locator("main").press("Home")
    expect(page.get_by_text("One", exact=True)).to_be_in_viewport()
    server.delta(content="Last")
    server.finish()
    expect(page.get_by_text("Last", exact=True)).not_to_be_in_viewport()


def test_retry_makes_room_for_an_answer_that_the_context_cut(page, server):
    server.exchange("One", "Uno")
    server.exchange("Two", "Do", "length", 100)
    expect(page.locator(".note").last).to_contain_text("context is full. Retry drops")
    button(page, "Retry").click()
    assert contents(server.answer("Dos")) == ["Two"]
    assert contents(server.exchange("Three", "Tres")) == ["Two", "Dos", "Three"]


def test_old_turns_are_dropped_when_the_context_fills(inside, page, monkeypatch):
    runtime, client = inside(model=text_model("byte level"), context=256)
    visit(page, client.base_url, 360)
    script(runtime, monkeypatch, "Yes")
    question = "x"
    while len(runtime.encoder.encode(question)) < 90:  # two fit, and three do not
        question += " x"
    for _ in range(3):
        exchange(page, question)
    expect(page.locator(".assistant .text")).to_have_text(["Yes"] * 3)
    expect(page.locator(".turn:first-child + .divider")).to_contain_text("no longer sees the turns above")
    expect(page.locator(".foot .note").last).to_contain_text("1 old turn was dropped")
    screenshot(page, "dropped")

    exchange(page, question * 4)
    expect(page.get_by_role("alert")).to_contain_text("too long even by itself")
    expect(page.get_by_label("Message")).to_have_value(question * 4)
    assert contents(exchange(page, "Hi")) == [question, "Yes", question, "Yes", "Hi"]


@pytest.mark.parametrize(
    ("routing", "screen", "opening", "legend", "detail"),
    [
        ("dense", SCREENS[0], "ran all", "No router", "layer 2: ran"),
        ("both", SCREENS[1], "could skip", "more layers.*plan of", "skipped"),
        ("moe", SCREENS[2], r"4 of a layer's 10 experts.*\d reads from disk", "experts differ", "experts"),
        ("depth", SCREENS[3], "could skip.*no reads", "more layers", "skipped"),
    ],
)
def test_the_routing_view(inside, page, monkeypatch, routing, screen, opening, legend, detail):
    budget = {"expert_bytes": 100_000} if routing == "moe" else {}
    runtime, client = inside(model=text_model("sentencepiece", routing=routing), cached_prefixes=2, **budget)
    visit(page, client.base_url, *screen)
    text = HOSTILE[:70] + "\nA heron mends the river." * 30
    script(runtime, monkeypatch, text)
    for _ in range(2):  # the second turn starts from the prefix cache
        exchange(page, "Hello")
    page.reload()
    routes = page.locator(".routes").last
    expect(routes).to_be_hidden()
    page.get_by_role("switch").press("Space")
    assert routes.locator(".tokens").text_content() == text
    expect(routes.locator(".opening")).to_contain_text(re.compile(opening))
    expect(routes.locator(".opening")).to_be_in_viewport()
    expect(routes.locator(".note")).to_contain_text(re.compile(legend))
    assert "Router" in routes.locator("dt").all_text_contents()

    tokens, layers = routes.get_by_role("option"), page.get_by_role("list", name="Layers")
    tab_to(page, tokens.first, "Tab")
    for key, token in (("End", tokens.last), ("Home", tokens.first), ("ArrowRight", tokens.nth(1))):
        page.keyboard.press(key)
        expect(token).to_be_focused()
        expect(token).to_be_in_viewport()
        expect(layers).to_be_in_viewport(ratio=0.99)
    screenshot(page, f"routes-{routing}")
    page.keyboard.press("Enter")
    expect(layers).to_be_focused()
    page.keyboard.press("Escape")
    expect(layers).to_be_hidden()
    expect(tokens.nth(1)).to_be_focused()
    assert detail in tokens.evaluate_all("all => all.slice(0, 60).map(one => (one.click(), layers.textContent)).join()")


def test_a_model_with_no_chat_template_continues_the_text(inside, page, trained):
    visit(page, inside(model=trained)[1].base_url)
    expect(page.get_by_text("no chat template")).to_be_visible()
    assert exchange(page, "The miller")["prompt"] == "The miller"
    assert page.locator(".tokens").text_content() == page.locator(".assistant .text").text_content() != ""


def test_it_asks_for_the_key_and_outlives_the_server(launch, page):
    with launch("--threads", "1", model=endless_model(), BYPATH_API_KEY="sesame") as (_, url):
        visit(page, url, 360)
        for key, message in (("wrong", "needs its API key"), ("sesame", "refused")):
            expect(page.get_by_role("alert")).to_contain_text(message)
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(page.get_by_label("API key")).to_be_hidden()
        send(page, "A heron")
        expect(page.locator(".assistant .text")).not_to_be_empty()
    expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost. Press Retry")
    expect(page.locator(".foot .note")).to_contain_text("interrupted")
    assert "sesame" not in page.evaluate("JSON.stringify(sessionStorage)")
    send(page, "Still there?")
    expect(page.get_by_role("alert")).to_contain_text("Press Send")
    expect(page.get_by_label("Message")).to_have_value("Still there?")
