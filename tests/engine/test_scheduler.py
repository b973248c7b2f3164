"""The scheduler against a fake backend, whose next token is the sum of all tokens so far."""

import numpy as np
import pytest

from bypath.engine.backend import UNBOUNDED, CacheCost, Usage
from bypath.engine.request import Generation, Scoring
from bypath.engine.scheduler import MOST_RUNNING, Scheduler

VOCAB, POISON = 50, 49


class State:
    def __init__(self):
        self.tokens, self.copies = [], []

    computed = nbytes = property(lambda self: len(self.tokens))
    snapshots = ()

    def keep_snapshots(self, positions):
        assert not positions

    def reachable(self, tokens):
        return tokens


class FakeBackend:
    adapter_slots = 0
    cache_cost = CacheCost(np.ones(1, int), np.full(1, UNBOUNDED))

    def __init__(self, cache_bytes=10**6, step_tokens=16, step_predictions=16):
        self.cache_bytes, self.step_tokens, self.step_predictions = cache_bytes, step_tokens, step_predictions
        self.live, self.steps, self.peak = set(), [], 0

    def allocate(self, prompt, longest, stickiness, expert):
        if prompt == [POISON]:
            raise MemoryError
        self.live.add(state := State())
        return state

    def step(self, chunks):
        self.steps.append([len(chunk.ids) for chunk in chunks])
        assert sum(self.steps[-1]) <= self.step_tokens and {chunk.state for chunk in chunks} <= self.live
        following = []
        for state, ids, predictions in chunks:
            state.tokens += ids
            following += (np.cumsum(state.tokens) % POISON)[len(state.tokens) - predictions :].tolist()
            if POISON in ids:
                raise OSError("a bad sector")
        self.peak = max(self.peak, sum(state.computed for state in self.live))
        return np.eye(VOCAB, dtype=np.float32)[following]

    def copy_prefix(self, source, target, tokens, is_last_use):
        assert source in self.live
        target.tokens = source.tokens[:tokens]
        return tokens

    def free(self, state):
        self.live.remove(state)

    def stats(self, state):
        return Usage([state.computed])


def expected(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(sum(tokens) % POISON)
    return tokens


def drain(scheduler, prompts, count=10):
    requests = [Generation(prompt, count, lambda logits: int(logits.argmax())) for prompt in prompts]
    scheduler.waiting.extend(requests)
    while scheduler.running or scheduler.waiting:
        scheduler.step()
    return requests


def test_decoding_goes_first_and_prefill_fills_the_step():
    backend = FakeBackend()
    drain(Scheduler(backend), [[1], [2] * 40], 5)
    assert backend.steps == [[1, 15], [1, 15], [1, 10], [1, 1], [1, 1], [1], [1]]
    assert not backend.live


def test_preemption_keeps_the_budget_and_changes_no_token():
    backend, prompts = FakeBackend(cache_bytes=60), [[first, 2, 3] for first in range(8)]
    requests = drain(Scheduler(backend, cached_prefixes=4), prompts, 30)
    assert [request.tokens for request in requests] == [expected(prompt, 30) for prompt in prompts]
    assert 50 < backend.peak <= 60 and sum(map(sum, backend.steps)) > 8 * 32


def test_no_more_than_the_most_run_at_once():
    backend = FakeBackend(step_tokens=500, step_predictions=500)
    drain(Scheduler(backend), [[1]] * (MOST_RUNNING + 5), 2)
    assert [len(step) for step in backend.steps] == [MOST_RUNNING, MOST_RUNNING, 5, 5]


@pytest.mark.parametrize(("options", "steps"), [({"step_predictions": 4}, [8, 4, 1]), ({}, [13])])
def test_a_chunk_stops_at_the_limit_on_logits(options, steps):
    scheduler, request = Scheduler(backend := FakeBackend(**options)), Scoring([1] * 5, expected([1] * 5, 9)[5:])
    scheduler.waiting.append(request)
    while not request.finish_reason:
        scheduler.step()
    assert ([step for (step,) in backend.steps], request.is_greedy) == (steps, True)


def test_the_prefix_cache_saves_prefill_and_frees_what_it_drops():
    scheduler = Scheduler(backend := FakeBackend(), cached_prefixes=2)
    for first in range(4):
        drain(scheduler, [[first] * 12])
    (hit,), (miss,) = drain(scheduler, [[3] * 12 + [7]]), drain(scheduler, [[0] * 12 + [7]])
    assert (hit.cached_tokens, miss.cached_tokens, len(backend.live)) == (12, 0, 2)
    assert hit.tokens == expected(hit.prompt, 10)


def test_a_request_that_is_cancelled_during_a_failing_step_leaves_nothing_in_the_prefix_cache():
    scheduler, request = Scheduler(backend := FakeBackend(), cached_prefixes=2), Generation([1, POISON], 5, np.argmax)
    step, backend.step = backend.step, lambda chunks: setattr(request, "finish_reason", "cancelled") or step(chunks)
    scheduler.waiting.append(request)
    scheduler.step()
    assert not backend.live


def test_an_error_fails_only_the_requests_that_it_touches():
    scheduler = Scheduler(backend := FakeBackend(), cached_prefixes=2)
    unallocated, broken, fine = drain(scheduler, [[POISON], [POISON] * 16, [1, 2]])
    assert (type(unallocated.error), type(broken.error)) == (MemoryError, OSError)
    assert (fine.tokens, len(backend.live)) == (expected([1, 2], 10), 1)


def paced(backend, **options):
    scheduler = Scheduler(backend, **options)
    scheduler.pace = 0.2
    return scheduler


def arrive(scheduler, caller, prompts, count=1, sample=lambda logits: int(logits.argmax())):
    requests = [Generation(prompt, count, sample) for prompt in prompts]
    for request in requests:
        request.caller = caller
    scheduler.waiting.extend(requests)
    return requests


def steps_until(scheduler, requests):
    for steps in range(1, 10_000):
        scheduler.step()
        if all(request.finish_reason for request in requests):
            assert all(each.tokens == expected(each.prompt, each.max_new_tokens) for each in requests)
            return steps


def test_a_short_prompt_overtakes_a_long_one_and_cannot_starve_it():
    scheduler = paced(FakeBackend())
    (long,) = arrive(scheduler, "ann", [[1] * 1600])
    scheduler.step()
    assert steps_until(scheduler, arrive(scheduler, "bob", [[2] * 5])) == 1
    for caller in range(400):
        arrive(scheduler, caller, [[3] * 16])
        scheduler.step()
    assert long.finish_reason and long.tokens == expected(long.prompt, 1)


def test_a_prompt_waits_for_a_prefix_that_is_being_read():
    scheduler = paced(backend := FakeBackend(), cached_prefixes=2)
    steps_until(scheduler, [*arrive(scheduler, "ann", [[1] * 320 + [2]]), *arrive(scheduler, "bob", [[1] * 320 + [3]])])
    assert sum(map(sum, backend.steps)) < 360


def test_one_caller_cannot_take_every_place():
    scheduler = paced(FakeBackend(step_tokens=500, step_predictions=500))
    arrive(scheduler, "ann", [[1]] * 100, 50)
    scheduler.step()
    assert steps_until(scheduler, arrive(scheduler, "bob", [[2]])) == 1


def test_a_caller_whose_tokens_are_slow_to_sample_holds_up_nobody(monkeypatch):
    clock, samples = [0.0], []

    def slowly(logits):
        clock[0] += 1
        samples.append(len(backend.steps))
        return int(logits.argmax())

    monkeypatch.setattr(
        "bypath.engine.scheduler.time.perf_counter", lambda: clock.__setitem__(0, clock[0] + 1e-6) or clock[0]
    )
    scheduler = paced(backend := FakeBackend(cache_bytes=70))
    slow = arrive(scheduler, "ann", [[first] for first in range(8)], 9, slowly)
    assert steps_until(scheduler, arrive(scheduler, "bob", [[2]], 10)) == len(samples) == 10
    assert steps_until(scheduler, slow) and not backend.live
