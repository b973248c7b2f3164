"""The chat page, and the routes of an answer that it draws."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files
from typing import Any

from starlette.responses import HTMLResponse

from bypath.engine.detokenizer import Detokenizer
from bypath.engine.runtime import Runtime
from bypath.engine.text import TextGeneration
from bypath.evaluate.trace import MOST_TOKENS, layer_routes, savings
from bypath.report.routing import summary, terms

PARTS = {"style": r'<link rel="stylesheet" href="(.+?)">', "script": r'<script src="(.+?)"></script>'}
POLICY = [
    "default-src 'none'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any string as HTML
]


def page_response() -> HTMLResponse:
    """Its policy allows its own scripts and style, requests to this server, and nothing else."""
    page, policy = _assembled()
    # A browser would otherwise look up the host of every link that a model writes.
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache", "X-DNS-Prefetch-Control": "off"}
    return HTMLResponse(page, headers=headers)


def answer_routes(runtime: Runtime, choice: TextGeneration) -> dict[str, Any]:
    """For a finished choice that wanted its routes. Its last token never ran, and so has none."""
    assert choice.usage is not None
    span = slice(len(choice.prompt), min(len(choice.tokens) - 1, len(choice.prompt) + MOST_TOKENS))
    detokenizer, figures = Detokenizer(runtime.encoder.tokenizer, choice.prompt), savings(runtime, choice)
    tokens = list(map(detokenizer.push, choice.tokens[span]))
    rest = [detokenizer.push(token) for token in choice.tokens[span.stop :] if token not in choice.stop_ids]
    return {
        "tokens": tokens,
        "rest": "".join(rest) + detokenizer.rest(),  # the text after the last token whose route is given
        "layers": layer_routes(runtime.spec, choice, span),
        "plan": choice.usage.experts,
        "savings": figures,
        "summary": summary(figures, runtime.spec),
        "terms": terms(figures, runtime.spec),
    }


@cache
def _assembled() -> tuple[str, str]:
    """The page and its policy. Its parts are inlined, since a browser would ask for them without the API key."""
    page, policy = _read("index.html"), list(POLICY)
    for tag, pattern in PARTS.items():
        parts = {match[0]: _read(match[1]) for match in re.finditer(pattern, page)}
        policy.append(f"{tag}-src {' '.join(map(_hash_source, parts.values()))}")
        for reference, text in parts.items():
            page = page.replace(reference, f"<{tag}>{text}</{tag}>")
    return page, "; ".join(policy)


def _read(name: str) -> str:
    return (files("bypath.serve") / "static" / name).read_text(encoding="utf-8")


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
