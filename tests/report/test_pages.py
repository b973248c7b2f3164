"""Both pages in headless Chromium, and the figures behind the routing page."""

import json
import shutil

import pytest
from browser import chromium
from support import shared_model, tiny_flags

HOSTILE = "</script><img src=x onerror=\"document.title='broken'\"> & Zoë's 東京 🏮\n'"


@pytest.fixture(scope="module")
def visit():
    """Open a file. The test fails on any console message or request, or if text became an element."""
    with chromium() as browser:

        def opened(file, **options):
            page, messages, asked = browser.new_page(**options), [], []
            page.on("console", lambda message: messages.append(message.text))
            page.on("pageerror", lambda error: messages.append(error))
            page.on("request", lambda request: asked.append(request.url))
            page.goto(file.as_uri())
            assert (messages, asked, page.locator("img, script").count()) == ([], [file.as_uri()], 0)
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page

        yield opened


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 380)])
def test_the_routing_page(trained, tmp_path, command, visit, scheme, width):
    out = tmp_path / "new" / "routing.html"
    flags = ["--prompt", HOSTILE[:28], "--prompt", HOSTILE[28:], "--max-new-tokens", 5, "--share", 0.5, "--json"]
    layer = json.loads(command("inspect", trained, *flags, "--out", out).out)["layers"][1]
    page = visit(out, color_scheme=scheme, viewport={"width": width, "height": 800})
    assert page.locator(".text").text_content().startswith(HOSTILE[:28])
    assert "".join(page.locator(".use .prompt").all_text_contents()) == HOSTILE
    assert 0 < page.locator(".map .ran").count() == sum(layer["ran"]) < len(layer["ran"])

    cell, tip = page.locator(".map td[aria-label]").first, "cell => getComputedStyle(cell, '::after').content"
    assert cell.evaluate(tip) == "none"
    cell.hover()
    assert f"score {layer['scores'][0]:.3f}" in cell.evaluate(tip)


def test_every_kind_of_model_gets_a_page(routing, trained, tmp_path, command, visit):
    model, out = tmp_path / "<img onerror=x>", tmp_path / "routing.html"
    shared_model(routing, vocab_size=320).save_pretrained(model)
    shutil.copy(trained / "tokenizer.json", model)
    command("inspect", model, "--prompt", HOSTILE, "--max-new-tokens", 0, "--out", out)
    page = visit(out, viewport={"width": 390, "height": 800})
    finding = page.locator("h1 + p").text_content()
    assert "of the dense twin's FLOPs" in finding and finding.endswith(".") and ". " not in finding
    assert ("experts" in finding, "on average" in finding) == (
        routing in ("experts", "both", "moe", "whole"),
        routing in ("depth", "both", "converted", "whole"),
    )
    # Only the table with a column for each expert may need to be scrolled.
    assert page.locator(".scroll:not(:has(.use))").evaluate_all("all => all.every(a => a.scrollWidth <= a.clientWidth)")
    assert all("token →" in each for each in page.locator(".map, .choices").all_text_contents())
    assert page.locator(".choices").count() or routing != "moe"
    assert (page.locator(".text").text_content(), page.title()) == (HOSTILE, f"Routing in {model.name}")
    assert page.locator(".prompt").count() == (0 if routing in ("dense", "depth", "recurrent", "moe") else 6)


def test_the_comparison_page(text_file, tmp_path, command, visit):
    data = shutil.copy(text_file, tmp_path / "<img onerror=x>.txt")
    command("compare", *tiny_flags(data, steps=4), "--twin", "depth", "--out", tmp_path / "study")
    page = visit(tmp_path / "study" / "comparison.html", viewport={"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert data.name in page.locator("details").text_content()
    assert (page.locator("figure").count(), page.locator("figure polyline").count()) == (4, 8)
    assert "a verdict needs 3 seeds" in page.locator("h1 + p").text_content()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--prompt", ""], "empty"), (["--max-new-tokens", 5000], "2,048"), (["--out", "config.json"], ".html")],
)
def test_a_mistake_writes_nothing(trained, tmp_path, command, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in command("inspect", trained, "--prompt", "A", "--out", "a.html", *flags, status=2).err
    assert not list(tmp_path.iterdir())
