"""A long load of good, malformed, oversized and abandoned requests. It fails on a 5xx or a slot that stays taken."""

import argparse
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import psutil
from common import print_row
from server_process import posted, serving

CLIENTS, QUEUE = 12, 12
WORDS = ["the", "ferry", "Zoë", "counts", "東京", "🏮", "seven", "baskets", "\n"]
MALFORMED = [b"", b"{", b"\xff", b'{"prompt": 7}', rb'{"prompt": "\ud800"}', b'{"prompt": "a", "n": 99}', b"[" * 9999]


def one_request(port, draw):
    text = " ".join(draw.choices(WORDS, k=draw.randint(1, 80)))
    good = {"prompt": text, "max_tokens": draw.randint(1, 64), "n": draw.randint(1, 3), "stream": draw.random() < 0.5}
    bodies = {
        "good": good | {"logprobs": draw.choice([None, 3]), "stop": draw.choice(WORDS)},
        "abandoned": good | {"max_tokens": 100, "ignore_eos": True},
        "malformed": draw.choice(MALFORMED),
        "past the context": {"prompt": "ferry " * 20_000},
        "oversized": b" " * 3_000_000,
    }
    (kind,) = draw.choices(list(bodies), [8, 4, 2, 1, 1])
    with posted(port, bodies[kind]) as connection:
        if kind == "abandoned":
            time.sleep(draw.random() / 5)
            return kind, 0
        response = connection.getresponse()
        return kind, 500 if b'"server_error"' in response.read() else response.status


def client(port, seed, end):
    draw, seen = random.Random(seed), Counter()
    while time.monotonic() < end:
        seen[one_request(port, draw)] += 1
        time.sleep(0.1)
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=int, default=10)
    arguments = parser.parse_args()
    with serving(arguments.model, "--max-queue", QUEUE) as (process, port), ThreadPoolExecutor(CLIENTS) as pool:
        end = time.monotonic() + 60 * arguments.minutes
        clients = [pool.submit(client, port, seed, end) for seed in range(CLIENTS)]
        for minute in range(1, arguments.minutes + 1):
            time.sleep(60)
            print_row(f"Minute {minute}", f"{psutil.Process(process.pid).memory_info().rss / 1e6:.0f} MB")
        seen = sum((each.result() for each in clients), Counter())
        time.sleep(2)
        metrics = urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        with posted(port, {"prompt": "a", "n": QUEUE}) as connection:
            whole_queue = connection.getresponse().status
    for (kind, status), count in sorted(seen.items()):
        print_row(kind, status or "-", count)
    assert max(status for _, status in seen) < 500 and 'status="5' not in metrics
    assert "bypath_requests_running 0.0" in metrics and "bypath_requests_waiting 0.0" in metrics and whole_queue == 200
