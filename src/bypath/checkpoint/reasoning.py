"""Telling a model's reasoning from its answer, for the engine and for training alike.

Reasoning stands between <think> and </think>. The prompt may open the block, and a token limit may leave it unclosed.
"""

OPEN, CLOSE = "<think>", "</think>"
FIELDS = ("reasoning_content", "thinking", "reasoning")  # of a message; templates read the first two


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(OPEN)


def closes_reasoning(prompt: str) -> bool:
    """A template turns reasoning off by ending the prompt with an empty block."""
    return prompt.rstrip().endswith(CLOSE)


def split_reasoning(text: str, is_open: bool = False) -> tuple[str | None, str]:
    """The reasoning that a whole answer starts with, if any, and the rest. `is_open` says that its prompt opened it."""
    before, closer, after = text.partition(CLOSE)
    if before.lstrip().startswith(OPEN):
        return before.lstrip().removeprefix(OPEN), after
    return (before, after) if closer and is_open else (None, text)


class ReasoningSplitter:
    """The same for text that is still being written. A block may open anywhere, since a call in it must never run."""

    def __init__(self, is_open: bool) -> None:
        self.is_open, self._held = is_open, ""

    def push(self, text: str, is_last: bool = False, sees_tags: bool = True) -> list[tuple[str, bool]]:
        """Runs of text, each with whether it is reasoning. The tags count as reasoning, and are never cut."""
        rest, runs = self._held + text, []
        while sees_tags and (tag := CLOSE if self.is_open else OPEN) in rest:
            before, _, rest = rest.partition(tag)
            runs += [(before, self.is_open), (tag, True)]
            self.is_open = not self.is_open
        tag = "" if is_last or not sees_tags else CLOSE if self.is_open else OPEN
        self._held = next((tag[:size] for size in range(1, len(tag)) if rest.endswith(tag[:size])), "")
        return [run for run in (*runs, (rest.removesuffix(self._held), self.is_open)) if run[0]]
