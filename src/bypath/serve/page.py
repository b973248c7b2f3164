"""The chat page, and the routes of an answer that it draws."""

import base64
import hashlib
import re
from importlib.resources import files
from typing import Any

from starlette.responses import HTMLResponse

from bypath.engine.detokenizer import Detokenizer
from bypath.engine.runtime import Runtime
from bypath.engine.text import TextGeneration
from bypath.evaluate.trace import MOST_TOKENS, layer_routes


def page_response() -> HTMLResponse:
    """Its policy allows its own script and style, requests to this server, and nothing else."""
    page = files("bypath.serve").joinpath("page.html").read_text(encoding="utf-8")
    inline = re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    allowed = [f"{tag}-src 'sha256-{_digest(text)}'" for tag, text in inline]
    policy = ["default-src 'none'", *allowed, "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    return HTMLResponse(page, headers={"Content-Security-Policy": "; ".join(policy), "Cache-Control": "no-cache"})


def answer_routes(runtime: Runtime, choice: TextGeneration) -> dict[str, Any]:
    """For a finished choice that wanted its routes. Its last token never ran, and so has none."""
    assert choice.usage is not None
    span = slice(len(choice.prompt), min(len(choice.tokens) - 1, len(choice.prompt) + MOST_TOKENS))
    layers = layer_routes(runtime.spec, choice, span)
    detokenizer = Detokenizer(runtime.encoder.tokenizer, choice.prompt)
    return {"tokens": list(map(detokenizer.push, choice.tokens[span])), "layers": layers, "plan": choice.usage.experts}


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
