"""Both pages in headless Chromium, and the figures behind the routing page."""

import json
import shutil

import pytest
from browser import SCREENS, chromium, screenshot
from scripted import text_model
from support import saved_model, shared_model, tiny_flags

from bypath.engine.runtime import Runtime
from bypath.evaluate.trace import trace
from bypath.report.routing import page as routing_page
from bypath.report.routing import summary, twin_costs

HOSTILE = "</script><img src=x onerror=\"document.title='broken'\"> & Zoë's 東京 🏮\n'"


@pytest.fixture(scope="module")
def visit():
    """Open a file. The test fails on any console message or request, or if text became an element."""
    with chromium() as browser:

        def opened(file, **options):
            for context in browser.contexts:
                context.close()
            page, messages, asked = browser.new_page(**options), [], []
            page.on("console", lambda message: messages.append(message.text))
            page.on("pageerror", lambda error: messages.append(error))
            page.on("request", lambda request: asked.append(request.url))
            page.goto(file.as_uri())
            assert (messages, asked, page.locator("img, script").count()) == ([], [file.as_uri()], 0)
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page

        yield opened


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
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
    printed = command("inspect", model, "--prompt", HOSTILE, "--max-new-tokens", 0, "--out", out).out
    page = visit(out, viewport={"width": 360, "height": 800})
    parameters, memory = page.locator("h1 + p").text_content().split(". ")
    assert "parameters that this model stores" in parameters and "Memory held" in memory and "from disk" in memory
    assert printed.startswith(f"{parameters}. {memory}\n")
    has_experts = routing in ("experts", "both", "moe", "delta", "whole")
    skips = routing in ("depth", "both", "converted", "whole")
    assert ("experts" in parameters, "skip" in parameters) == (has_experts, skips)
    terms = page.locator("dt").all_text_contents()
    assert ("Expert" in terms, "Miss" in terms, "Depth" in terms) == (has_experts, has_experts, skips)
    # Only the table with a column for each expert may need to be scrolled.
    assert page.locator(".scroll:not(:has(.use))").evaluate_all("all => all.every(a => a.scrollWidth <= a.clientWidth)")
    assert all("token →" in each for each in page.locator(".map, .choices").all_text_contents())
    assert page.locator(".choices").count() or routing != "moe"
    assert (page.locator(".text").text_content(), page.title()) == (HOSTILE, f"Routing in {model.name}")
    assert page.locator(".prompt").count() == (6 if routing in ("experts", "both", "converted", "whole") else 0)


@pytest.mark.parametrize(("width", "scheme"), SCREENS)
def test_first_loads_are_told_from_misses(tmp_path, visit, width, scheme):
    runtime, out = (
        Runtime(text_model("byte level", routing="moe"), threads=1, expert_bytes=100_000),
        tmp_path / "a.html",
    )
    figures = trace(runtime, [list(range(10, 20))], 20)
    out.write_text(routing_page(figures, runtime.spec, [b"word "] * 30, "tiny", ["A"]), encoding="utf-8")
    page = visit(out, color_scheme=scheme, viewport={"width": width, "height": 800})
    first, misses = figures["first_loads"], figures["expert_loads"] - figures["first_loads"]
    assert 0 < first <= 20 and misses > 1
    assert f"{first} first loads and {misses} misses" in page.locator(".finding").text_content()
    assert 0 < page.locator(".choices .loaded[data-first]").count() <= first
    assert 0 < page.locator(".choices .loaded:not([data-first])").count() <= misses
    assert "up to 100 kB of the" in page.locator(".budget").text_content()
    assert figures["held_weight_bytes"] <= figures["weight_bytes"] - figures["all_expert_bytes"] + 100_000

    for key in ("Tab", "Tab", "Tab", "Enter"):  # the link to the terms, and then the layers
        page.keyboard.press(key)
    assert page.locator("details[open]").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    screenshot(page, f"inspect-{width}-{scheme}", full_page=True)


@pytest.mark.parametrize("routing", ["dense", "depth", "moe", "experts"])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_stored_parameters_are_the_matrices_of_the_model(routing, backend):
    runtime = Runtime(saved_model(routing), "f32", threads=1, backend=backend)
    figures, named = trace(runtime, [[1, 2, 3, 4, 5, 6]], 2), shared_model(routing).named_parameters()
    stored = sum(each.numel() for name, each in named if each.ndim > 1 and "embed" not in name and "plan" not in name)
    assert figures["stored_parameters"] == stored
    assert (figures["parameters"] == stored) == ("ran all" in summary(figures, runtime.spec)) == (routing == "dense")


def test_a_large_mixture_of_experts_shows_its_saving_and_no_twin():
    runtime = Runtime(saved_model("moe"), threads=1)
    figures = trace(runtime, [[1, 2, 3]], 0) | {"parameters": 428.6e6, "stored_parameters": 1334.6e6}
    figures |= {"twin_parameters": 427.8e6, "twin_flops": figures["flops"]}
    assert "429 million of the 1.33 billion parameters that this model stores (32%)" in summary(figures, runtime.spec)
    assert not twin_costs(figures)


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
