"""Speculative decoding by prompt lookup: guess that the text goes on as it did the last time that it ended like this.

A step checks the guesses for little more than the cost of one token, since it reads the weights once. Each token is
still sampled from the model's own logits, so a draft decides only how many tokens a step gives.
"""

from collections import defaultdict

MOST_DRAFT_TOKENS = 11
LEAST_MATCH = 2
INDEXED_AT_ONCE = 4096  # tokens in a step, so that a long prompt does not stall the other requests
# How often a guess is right, by the length of the match before it: at first, and worth this many observations.
USUAL_ACCEPTANCE, USUAL_WEIGHT = (0.15, 0.35, 0.5, 0.65, 0.75, 0.8, 0.88), 4
LONGEST_MATCH = LEAST_MATCH + len(USUAL_ACCEPTANCE) - 1
KEY_LENGTHS = (LONGEST_MATCH, 4, LEAST_MATCH)
# After a long match has ended, the text may rejoin it within this many tokens, which counts as a match of that length.
EDIT_TOKENS, REJOINED_MATCH = 6, 5
USUAL_COST, LEAST_COST, COST_RATE, FORGETTING = 0.15, 0.08, 0.2, 0.01


class Drafter:
    """One request's guesses. It learns how good they are at every step, also at those that do not run them."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # where each run of tokens last ended
        self._indexed = 0
        self._right = [USUAL_WEIGHT * share for share in USUAL_ACCEPTANCE]
        self._tried = [float(USUAL_WEIGHT)] * len(USUAL_ACCEPTANCE)
        # Of the last guess: the position, where its match ended, the match's length, and its tokens.
        self._last: tuple[int, int, int, list[int]] = (0, 0, 0, [])
        self._parted = (0, 0)  # where the last long match stopped: in the earlier text, and in the later

    def propose(self, tokens: list[int], most: int, cost: float) -> list[int]:
        """Guess on while the chance that every guess so far is right is above the `cost` of checking one more."""
        self._learn(tokens)
        end, match = self._find(tokens)
        if match < REJOINED_MATCH and (rejoined := self._rejoin(tokens)):
            end, match = rejoined, REJOINED_MATCH
        # A guess may run past the end of the text, when that is in a loop.
        guess = [tokens[end + at % (len(tokens) - end)] for at in range(MOST_DRAFT_TOKENS)] if match else []
        self._last, chance = (len(tokens), end, match, guess), 1.0
        for count in range(min(most, len(guess))):
            chance *= self._right[_kind(match + count)] / self._tried[_kind(match + count)]
            if chance <= cost:
                return guess[:count]
        return guess[: max(0, most)]

    def _learn(self, tokens: list[int]) -> None:
        position, end, match, guess = self._last
        for at, (guessed, token) in enumerate(zip(guess, tokens[position:])):
            self._tried[_kind(match + at)] += 1
            if guessed != token:
                if match + at > REJOINED_MATCH:
                    self._parted = (end + at, position + at)
                break
            self._right[_kind(match + at)] += 1

    def _rejoin(self, tokens: list[int]) -> int:
        """Where the earlier text goes on after a small edit, such as a new name; or 0."""
        earlier, later = self._parted
        nearby = tokens[earlier : min(earlier + EDIT_TOKENS, later - 1)] if len(tokens) - later <= EDIT_TOKENS else []
        return earlier + nearby.index(tokens[-1]) + 1 if earlier and tokens[-1] in nearby else 0

    def _find(self, tokens: list[int]) -> tuple[int, int]:
        """Where the text ended like this before, and for how many tokens the two agree."""
        indexed = min(len(tokens), self._indexed + INDEXED_AT_ONCE)
        for end in range(self._indexed, indexed):
            for length in KEY_LENGTHS:
                self._ends[tuple(tokens[max(0, end - length) : end])] = end
        self._indexed = indexed
        for length in KEY_LENGTHS:
            if length < len(tokens) and (end := self._ends.get(tuple(tokens[-length:]), 0)):
                while length < min(end, LONGEST_MATCH) and tokens[end - 1 - length] == tokens[-1 - length]:
                    length += 1
                return end, length
        return 0, 0


class DraftCost:
    """What checking a draft token costs, as a share of what a decoded token costs without drafts.

    It is measured for each size of batch. It is near 1 in a full batch, or when experts are read from disk.
    """

    def __init__(self) -> None:
        self._plain_seconds: dict[int, float] = {}
        self._costs = defaultdict[int, float](lambda: USUAL_COST)

    def of(self, requests: int) -> float:
        """No drafts come before a plain step has been timed."""
        return max(LEAST_COST, self._costs[requests]) if requests in self._plain_seconds else 1.0

    def observe(self, requests: int, drafted: int, seconds: float) -> None:
        """Take in a step of decoding alone."""
        plain = self._plain_seconds.get(requests, seconds)
        if drafted:
            cost = min(1.5, max(0, seconds / plain - 1) * requests / drafted)
            self._costs[requests] += COST_RATE * (cost - self._costs[requests])
        else:
            # One stall must not make drafts look cheap, nor end them for good.
            self._plain_seconds[requests] = min(seconds, plain + COST_RATE * (min(seconds, 2 * plain) - plain))
            self._costs[requests] += FORGETTING * (USUAL_COST - self._costs[requests])


def _kind(match: int) -> int:
    return min(match, LONGEST_MATCH) - LEAST_MATCH
