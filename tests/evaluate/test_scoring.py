"""Causal scores against the torch model, and what they count."""

import math
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import prose

import bypath
from bypath.checkpoint.tokenizer import read_tokenizer, token_bytes
from bypath.data.sources import Piece
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError
from bypath.evaluate.scoring import cut_windows, score_examples, windows_of
from bypath.evaluate.speed import time_requests


@pytest.fixture(scope="module")
def runtime(trained):
    return Runtime(trained, "f32")


def score_text(runtime, pieces, window, prompt=32, most=None):
    return score_examples(runtime, islice(windows_of(runtime, pieces, window, prompt), most))


@pytest.mark.parametrize("prompt", [2, 32])
def test_the_score_is_the_torch_models_over_the_scored_bytes(trained, runtime, prompt):
    text, model, tokenizer = prose(30, seed=9), bypath.load(trained), read_tokenizer(trained)
    nats, targets, selected, fed = 0, [], 0, 0
    for ids in torch.tensor([tokenizer.encode(text).ids]).split(64, 1):
        if ids.shape[1] > prompt:
            out = model(ids[:, :-1], plan_tokens=prompt)
            nats -= out.logits[0, prompt - 1 :].log_softmax(-1).gather(1, ids[0, prompt:, None]).sum().item()
            targets += ids[0, prompt:].tolist()
            selected, fed = selected + out.routes[1].selected.sum().item(), fed + ids.shape[1] - 1
    figures = score_text(runtime, [Piece(text, True)], 64, prompt)
    assert figures["tokens"] == len(targets)
    assert figures["perplexity"] == pytest.approx(math.exp(nats / len(targets)), 1e-4)
    assert figures["bits_per_byte"] == pytest.approx(nats / math.log(2) / token_bytes(tokenizer)[targets].sum(), 1e-4)
    assert figures["realised_share"] == {"1": selected / fed}
    assert figures["cache_bytes_per_token"] / figures["dense_cache_bytes_per_token"] == pytest.approx(
        (1 + selected / fed) / 2
    )


@given(text=st.text(st.characters(exclude_categories=["Cs"])))
def test_token_bytes_add_up_to_the_text(trained, text):
    tokenizer = read_tokenizer(trained)
    assert token_bytes(tokenizer)[tokenizer.encode(text).ids].sum() == len(text.encode())


@given(seed=st.integers(0, 100))
def test_later_text_changes_no_figure(runtime, seed):
    start = Piece(prose(40), False)
    figures = [score_text(runtime, [start, Piece(prose(9, later), True)], 64, 4, 3) for later in (seed, -1)]
    assert figures[0] == figures[1]


def test_windows_cross_pieces_but_not_documents(trained):
    tokenizer, pieces = read_tokenizer(trained), [Piece(prose(5), False), Piece(prose(4), True), Piece("Zoë", True)]
    *windows, last = cut_windows(pieces, tokenizer, 16)
    assert {len(window) for window in windows[:-1]} == {16}
    assert tokenizer.decode([token for window in windows for token in window]) == prose(5) + prose(4)
    assert tokenizer.decode(last) == "Zoë"


def test_nothing_to_score_is_an_error(runtime):
    with pytest.raises(UsageError, match="--prompt-tokens"):
        score_text(runtime, [Piece("Too short.", True)], 64)


def test_timing_counts_the_bytes_of_the_blocks_that_ran(trained):
    runtimes = [Runtime(trained, share=share) for share in (0, 1)]
    none, every = (time_requests(runtime, [[5] * 20] * 3, 10) for runtime in runtimes)
    assert 2 * none.cache_bytes == none.dense_cache_bytes == every.cache_bytes
    head = runtimes[0].backend.weight_bytes.head
    assert every.step_bytes - head == pytest.approx(2 * (none.step_bytes - head))
