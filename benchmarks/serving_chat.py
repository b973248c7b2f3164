"""The time to the first token as a conversation grows, with the prefix cache and without it."""

import argparse
import statistics
import time

from common import THREADS, print_row

from bypath import SamplingParams
from bypath.engine.conversation import Conversation
from bypath.engine.runtime import Runtime

MESSAGE = "Day {}: the ferry left at dawn with seven baskets of plums, and nobody on the quay waved. What came next?"
TURNS_TIMED = 3


def first_token_seconds(conversation):
    """From the message to its answer's first token, with the tokenizing of the whole history."""
    started, message = time.perf_counter(), MESSAGE.format(len(conversation.turns))
    request = conversation.request(message)
    list(conversation.answer(message, request))
    return request.first_at - started, request


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    cached, uncached = (
        Conversation(Runtime(arguments.model, threads=THREADS, cached_prefixes=entries), SamplingParams(24))
        for entries in (1, 0)
    )
    print_row("Prompt tokens", "Of those, read", "First token", "With no prefix cache")
    for history in (100, 1000, 2000, 4000):
        timed = [first_token_seconds(cached)]
        while len(timed[-1][1].prompt) < history or len(timed) <= TURNS_TIMED:
            timed.append(first_token_seconds(cached))
        seconds, last = statistics.median(each for each, _ in timed[-TURNS_TIMED:]), timed[-1][1]
        uncached.turns = cached.turns[:-1]
        cells = (f"{1000 * each:,.0f} ms" for each in (seconds, first_token_seconds(uncached)[0]))
        print_row(f"{len(last.prompt):,}", len(last.prompt) - last.cached_tokens, *cells)
