"""A chat of random tokens that nearly fills the context, within a limit on memory: its peak, and what is read again."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import THREADS, Table, new_parser, watch_memory

from bypath.engine.runtime import Runtime

END, OPENING, MESSAGE_TOKENS, SPARE_TOKENS = 0, [5, 6, 7], 1000, 768


def chat(path, budget, context):
    """As a template would, the next turn rewrites the last answer."""
    runtime = Runtime(path, threads=THREADS, memory_bytes=int(budget), context=int(context), cached_prefixes=4)
    runtime.scheduler.prefix_cache.snapshots.turn_end_ids, draw, rows = {END}, random.Random(0), []

    def message(length):
        return [*(draw.randrange(10, runtime.spec.vocab) for _ in range(length - 1)), END]

    def ask(name, shared, added):
        runtime.finish([request := runtime.generation(shared + added + OPENING, 8, np.argmax)])
        rows.append([name, len(request.prompt), len(shared), request.cached_tokens])
        return shared + added

    messages = [message(MESSAGE_TOKENS) for _ in range((int(context) - SPARE_TOKENS) // MESSAGE_TOKENS)]
    history = ask("First", [], [token for each in messages for token in each])
    for name in ("Second", "Third"):
        history = ask(name, history, [OPENING[0], *message(20), *message(50)])
    ask("A branch from 1,500 tokens back", history[:-1500], message(50))
    print(json.dumps(rows))


if __name__ == "__main__":
    if sys.argv[1:2] == ["chat"]:
        sys.exit(chat(*sys.argv[2:]))
    parser = new_parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--gigabytes", type=int, default=4)
    parser.add_argument("--context", type=int, default=32768)
    arguments = parser.parse_args()
    table = Table("long_chat", arguments, "Turn", "Prompt", "Seen before", "Of those, read again", "Peak of all, GB")
    command = [sys.executable, __file__, "chat", arguments.file, arguments.gigabytes * 10**9, arguments.context]
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE) as process:
        peak, rows = watch_memory(process), json.load(process.stdout)
    for name, prompt, shared, cached in rows:
        table.add(name, *(f"{each:,}" for each in (prompt, shared, max(0, shared - cached))), f"{peak / 1e9:.2f}")
    table.save()
    assert peak <= arguments.gigabytes * 10**9
