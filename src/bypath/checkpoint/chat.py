"""Chat templates, rendered as transformers renders them. A template is a stranger's, so it runs in a sandbox."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bypath.checkpoint.tokenizer import special_tokens, tokenizer_settings
from bypath.errors import UsageError


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    special_tokens: dict[str, str]

    def render(self, messages: list[dict[str, Any]], ask: bool = False, variables: dict[str, Any] | None = None) -> str:
        """With `ask`, the text ends by opening the assistant's next turn."""
        given = {"add_generation_prompt": ask, **self.special_tokens, **(variables or {}), "messages": messages}
        try:
            return _compiled(self.text).render(given)
        except Exception as error:  # a template is a program, and its variables may be of any type
            raise UsageError(f"The model's chat template failed: {error}") from error


def chat_template(folder: Path) -> ChatTemplate:
    path = folder / "chat_template.jinja"
    text = path.read_text(encoding="utf-8-sig") if path.is_file() else tokenizer_settings(folder).get("chat_template")
    if isinstance(text, list):
        text = {entry["name"]: entry["template"] for entry in text}.get("default")
    if not text:
        raise UsageError(f"{folder} has no chat template. Give it plain text, or use a chat model.")
    return ChatTemplate(text, special_tokens(folder))


@lru_cache(maxsize=8)
def _compiled(text: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    # Generation tags only mark what to train on.
    return sandbox.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", text))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
