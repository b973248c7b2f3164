"""Drafts change how many tokens a step gives, and nothing else."""

import itertools
import random

import pytest
from support import random_ids, saved_model

import bypath
from bypath.engine.drafts import MOST_DRAFT_TOKENS, DraftCost, Drafter

PROMPTS = [random_ids(length, seed=length).tolist() for length in (2, 30, 9)]
VARYING = ("seconds", "accepted_draft_tokens", "expert_loads", "expert_bytes_read", "cached_tokens")


def outcome(done):
    return (
        done.token_ids,
        done.logprobs,
        done.finish_reason,
        {k: v for k, v in done.stats.items() if not k.endswith(VARYING)},
    )


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 4, "presence_penalty": 0.5}])
def test_no_token_logprob_or_count_changes(native_routing, sampling, monkeypatch):
    """The drafter here knows the answers, and spoils one guess in five."""
    options = {"threads": 1, "stickiness": 0.3 * (native_routing == "moe")}
    plain, drafting = (bypath.Engine(saved_model(native_routing), draft=each, **options) for each in (None, "auto"))
    expected, draw = plain.generate(PROMPTS, 40, logprobs=2, **sampling), random.Random(0)
    answers = {tuple(prompt[:2]): prompt + done.token_ids for prompt, done in zip(PROMPTS, expected)}

    def propose(drafter, tokens, most, cost):
        return [
            each if draw.random() < 0.8 else 0 for each in answers[tuple(tokens[:2])][len(tokens) :][: min(most, 7)]
        ]

    monkeypatch.setattr(Drafter, "propose", propose)
    together = drafting.generate(PROMPTS, 40, logprobs=2, **sampling)
    alone = [drafting.generate([prompt], 40, logprobs=2, **sampling)[0] for prompt in PROMPTS]
    assert list(map(outcome, together)) == list(map(outcome, alone)) == list(map(outcome, expected))
    assert min(done.stats["accepted_draft_tokens"] for done in together + alone) > 15
    later = [answers[tuple(PROMPTS[1][:2])] + [1]]  # the prefix cache holds nothing that was rejected
    assert outcome(drafting.generate(later, 5, logprobs=2)[0]) == outcome(plain.generate(later, 5, logprobs=2)[0])


def test_a_stop_inside_a_draft_ends_the_text_there(trained, monkeypatch):
    monkeypatch.setattr(DraftCost, "of", lambda cost, requests: 0.01)
    plain, drafting = (bypath.Engine(trained, threads=1, draft=each) for each in (None, "auto"))
    (free,) = plain.generate(["The miller"], 120)
    assert drafting.generate(["The miller"], 120)[0].stats["accepted_draft_tokens"] > 30
    for stop in (free.text[-40:-10], free.text[100:130]):
        assert outcome(drafting.generate(["The miller"], 120, stop=stop)[0]) == outcome(
            plain.generate(["The miller"], 120, stop=stop)[0]
        )


def test_a_long_match_gives_a_long_draft_and_new_text_none():
    text = list(range(100, 140))
    assert Drafter().propose(text + text[:10], 99, 0.1) == text[10 : 10 + MOST_DRAFT_TOKENS]
    assert Drafter().propose(text + text[:10], 3, 0.1) == text[10:13]
    assert Drafter().propose(text + text[:10], 99, 0.95) == Drafter().propose(text, 99, 0.1) == []


def test_a_draft_rejoins_its_text_one_token_after_an_edit():
    text, drafter = list(range(100, 140)), Drafter()
    for added in (text[:10], [*text[:10], 7]):
        drafter.propose(text + added, 9, 0.1)
    edited = [*text, *text[:10], 7, text[12]]
    assert drafter.propose(edited, 3, 0.1) == text[13:16]
    assert Drafter().propose(edited, 3, 0.1) == []


def test_guesses_that_keep_failing_stop():
    drafter, tokens, fresh, drafts = Drafter(), [], itertools.count(10), []
    for _ in range(30):
        tokens += [next(fresh), 1, 2]
        drafts.append(drafter.propose(tokens, 9, 0.1))
    assert drafts[1] and not any(drafts[10:])


def test_the_cost_is_measured_for_each_size_of_batch():
    cost = DraftCost()
    assert cost.of(1) == 1
    for _ in range(20):
        for requests, drafted, seconds in ((1, 0, 1.0), (1, 8, 1.8), (32, 0, 8.0), (32, 16, 12.0)):
            cost.observe(requests, drafted, seconds)
    assert (cost.of(1), cost.of(32)) == pytest.approx((0.1, 1.0), abs=0.05)
