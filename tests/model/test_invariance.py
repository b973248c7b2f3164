"""What must never change a logit: later tokens, the cache, chunking, padding, batching and packing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import PREFIX, close, documents, gradients, new_model, random_ids, shared_model

from bypath import BypathCache

TOLERANCE = 1e-4


@pytest.fixture(autouse=True)
def _restore_mode(routing):
    yield
    shared_model(routing).eval()


def alone(model, ids, **options):
    return model(torch.tensor([ids]), **options).logits[0]


@given(start=documents(PREFIX), first=documents(), second=documents())
def test_a_later_token_never_changes_an_earlier_logit(routing, start, first, second):
    model = shared_model(routing)
    close(alone(model, start + first)[: len(start)], alone(model, start + second)[: len(start)], TOLERANCE)


@given(prompt=documents(1, PREFIX - 1), first=documents(), second=documents())
def test_plan_tokens_keeps_a_short_prompt_causal(routing, prompt, first, second):
    model, count = shared_model(routing), len(prompt)
    logits = [alone(model, prompt + rest, plan_tokens=count)[:count] for rest in (first, second)]
    close(*logits, TOLERANCE)


@given(chunks=st.lists(documents(1, 7), min_size=1, max_size=5))
def test_cached_chunks_equal_one_pass(routing, chunks):
    model, ids = shared_model(routing), [token for chunk in chunks for token in chunk]
    cache, plan = BypathCache(model.config), model.make_plan(torch.tensor([ids]), plan_tokens=PREFIX)
    pieces = [alone(model, chunk, cache=cache, plan=plan) for chunk in chunks]
    close(torch.cat(pieces), alone(model, ids, use_cache=False), TOLERANCE)


@pytest.mark.parametrize("training", [False, True])
@given(rows=st.lists(documents(0), min_size=1, max_size=4), draw=st.randoms(use_true_random=False))
def test_padding_anywhere_changes_nothing(routing, training, rows, draw):
    model = shared_model(routing).train(training)
    ids, mask = random_ids(len(rows), 24), torch.zeros(len(rows), 24, dtype=torch.bool)
    for number, row in enumerate(rows):
        mask[number, draw.sample(range(24), len(row))] = True
        ids[number, mask[number]] = torch.tensor(row, dtype=torch.long)
    logits = model(ids, mask.long()).logits
    assert logits.isfinite().all()
    for number, row in enumerate(rows):
        if row:
            close(logits[number, mask[number]], alone(model, row), TOLERANCE)


@pytest.mark.parametrize("training", [False, True])
@given(packed=st.lists(documents(), min_size=2, max_size=4))
def test_packed_documents_run_as_if_alone(routing, training, packed):
    model = shared_model(routing).train(training)
    positions = torch.cat([torch.arange(len(document)) for document in packed])[None]
    logits = alone(model, [token for document in packed for token in document], position_ids=positions)
    close(logits, torch.cat([alone(model, document) for document in packed]), TOLERANCE)


def test_packing_and_padding_give_one_loss(routing):
    model, ids = shared_model(routing).train(), random_ids(2, 20)
    mask = torch.arange(20) < torch.tensor([[20], [11]])
    padded = model(ids, mask, labels=ids.masked_fill(~mask, -100))
    packed = model(ids[mask][None], position_ids=(mask.cumsum(1) - 1)[mask][None], labels=ids[mask][None])
    close(packed.loss, padded.loss)
    close(packed.router_losses, padded.router_losses)


def test_eager_equals_sdpa_past_one_block_of_queries(routing):
    model, ids = new_model(routing), random_ids(2, 300)
    fused = model(ids).logits
    model.set_attn_implementation("eager")
    head = model(ids[:, :140])
    close(torch.cat([head.logits, model(ids[:, 140:], cache=head.cache).logits], 1), fused, TOLERANCE)


def test_embeddings_and_kept_logits(routing):
    model, ids = shared_model(routing), random_ids(2, 12)
    whole, embeds = model(ids).logits, model.get_input_embeddings()(ids)
    close(model(inputs_embeds=embeds, logits_to_keep=3).logits, whole[:, -3:])
    close(model(ids, logits_to_keep=torch.tensor([0, 7])).logits, whole[:, [0, 7]])
    close(model(ids, return_dict=False)[0], whole)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_every_gradient(routing, reentrant):
    model, ids = new_model(routing).train(), random_ids(3, 16)
    model(ids, labels=ids).loss.backward()
    expected = gradients(model)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    model(ids, labels=ids).loss.backward()
    close(gradients(model), expected)


def test_the_chunked_loss_equals_the_plain_one(routing, monkeypatch):
    monkeypatch.setattr("bypath.model.losses.CHUNK_LOGITS", {"cpu": 1})
    model, ids = new_model(routing).train(), random_ids(3, 50)
    results = []
    for return_logits in (True, False):
        loss = model(ids, labels=ids, return_logits=return_logits).loss
        loss.backward()
        results.append({"loss": loss, **gradients(model)})
    close(*results)
