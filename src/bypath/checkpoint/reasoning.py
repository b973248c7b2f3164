"""Telling a model's reasoning from its answer, for the engine and for training alike.

Reasoning stands between two tags. The prompt may open the block, and a token limit may leave it unclosed.
"""

from collections.abc import Iterable
from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"
FIELDS = ("reasoning_content", "thinking", "reasoning")  # of a message; templates read the first two


class Tags(NamedTuple):
    open: str = OPEN
    close: str = CLOSE
    label: str = ""  # which follows `open`, and is no part of the reasoning


THINK = Tags()
OTHER_TAGS = (Tags("<|channel>", "<channel|>", "thought"), Tags("[THINK]", "[/THINK]"))  # Gemma's and Mistral's


def tags_of(template_text: str) -> Tags:
    return next((tags for tags in OTHER_TAGS if tags.open in template_text), THINK)


def opens_reasoning(prompt: str, tags: Tags = THINK) -> bool:
    return prompt.rstrip().removesuffix(tags.label).endswith(tags.open)


def closes_reasoning(prompt: str, tags: Tags = THINK) -> bool:
    """A template turns reasoning off by ending the prompt with an empty block."""
    return prompt.rstrip().endswith(tags.close)


def split_reasoning(text: str, is_open: bool = False) -> tuple[str | None, str]:
    """The reasoning that a whole answer starts with, if any, and the rest. `is_open` says that its prompt opened it."""
    before, closer, after = text.partition(CLOSE)
    if before.lstrip().startswith(OPEN):
        return before.lstrip().removeprefix(OPEN), after
    return (before, after) if closer and is_open else (None, text)


class ReasoningSplitter:
    """The same for text that is still being written. A block may open anywhere, since a call in it must never run."""

    def __init__(self, is_open: bool, tags: Tags = THINK) -> None:
        self.is_open, self.tags, self._held = is_open, tags, ""

    def meets_a_tag(self, text: str) -> bool:
        """If this were pushed next."""
        return self.tags[self.is_open] in self._held + text

    def push(self, text: str, is_last: bool = False, sees_tags: bool = True) -> list[tuple[str, bool]]:
        """Runs of text, each with whether it is reasoning. The tags count as reasoning, and are never cut."""
        rest, runs = self._held + text, []
        while sees_tags and (tag := self.tags[self.is_open]) in rest:
            before, _, rest = rest.partition(tag)
            runs += [(before, self.is_open), (tag, True)]
            self.is_open = not self.is_open
        tag = "" if is_last or not sees_tags else self.tags[self.is_open]
        self._held = begun_at_end(rest, [tag])
        return [run for run in (*runs, (rest.removesuffix(self._held), self.is_open)) if run[0]]


def begun_at_end(text: str, markers: Iterable[str]) -> str:
    """The longest end of the text that may yet become one of the markers."""
    starts = (marker[:size] for marker in markers for size in range(1, len(marker)))
    return max(filter(text.endswith, starts), key=len, default="")
