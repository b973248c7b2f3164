"""Stop strings. Text that may be the start of one is held back, so no part of one is ever shown."""

from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer


@lru_cache(maxsize=4)
def special_spellings(tokenizer: Tokenizer) -> dict[int, str]:
    return {token: added.content for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}


class StopFilter:
    """Looks for a stop string in the text as it is shown, and in the text with its special tokens spelled out."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.stop_strings, self.has_stopped = stop_strings, False
        self.found: str | None = None
        self._spelled = ""  # what is held back
        self._shown_at: list[int] = []  # the places in it of the characters that show

    def push(self, text: str, is_hidden: bool = False) -> str:
        """Return the text that can now be shown."""
        if not self.stop_strings or self.has_stopped:
            return "" if is_hidden or self.has_stopped else text
        if not is_hidden:
            self._shown_at += range(len(self._spelled), len(self._spelled) + len(text))
        self._spelled += text
        shown = self._shown(len(self._spelled))
        views = [(self._spelled, range(len(self._spelled))), (shown, self._shown_at)]
        found = [
            (places[at], each) for view, places in views for each in self.stop_strings if (at := view.find(each)) >= 0
        ]
        if found:
            self.has_stopped, (place, self.found) = True, min(found)
            return self._shown(place)
        begun = [places[start] for view, places in views if (start := self._first_begun(view)) is not None]
        return self._release(min(begun, default=len(self._spelled)))

    def rest(self) -> str:
        """What is still held back when the text ends."""
        return "" if self.has_stopped else self._release(len(self._spelled))

    def _first_begun(self, text: str) -> int | None:
        starts = (at for at in range(len(text)) if any(each.startswith(text[at:]) for each in self.stop_strings))
        return next(starts, None)

    def _shown(self, end: int) -> str:
        return "".join(self._spelled[at] for at in self._shown_at if at < end)

    def _release(self, end: int) -> str:
        shown = self._shown(end)
        self._spelled, self._shown_at = self._spelled[end:], [at - end for at in self._shown_at if at >= end]
        return shown
