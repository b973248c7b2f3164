"""transformers' `generate`, whose private hooks we rely on."""

import pytest
import torch
from support import DENSE, left_padded, new_model, random_ids, shared_model
from transformers import Qwen3Config, Qwen3ForCausalLM

from bypath.errors import UsageError

NEW = {"max_new_tokens": 10, "pad_token_id": 0}


@pytest.mark.parametrize("length", [1, 3, 20])
@pytest.mark.parametrize("way", ["uncached", "chunked", "lookup", "assisted"])
def test_every_way_of_decoding_gives_greedy_tokens(routing, way, length):
    model, ids = shared_model(routing), random_ids(1, 4).repeat(1, 5)[:, :length]
    options = {
        "uncached": {"use_cache": False},
        "chunked": {"prefill_chunk_size": 2},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "assisted": {"assistant_model": shared_model("both", seed=1)},
    }
    assert model.generate(ids, **NEW, **options[way]).tolist() == model.generate(ids, **NEW).tolist()


@pytest.mark.parametrize("draft", ["converted", "fewer experts", "stock"])
def test_a_draft_model_does_not_get_the_targets_plan(draft):
    model, ids = shared_model("both"), random_ids(1, 7)
    drafts = {
        "converted": shared_model("converted"),
        "fewer experts": shared_model("experts", num_experts=2),
        "stock": Qwen3ForCausalLM(Qwen3Config(**DENSE)).eval(),
    }
    assert model.generate(ids, assistant_model=drafts[draft], **NEW).tolist() == model.generate(ids, **NEW).tolist()


def test_left_padded_rows_equal_lone_ones(routing):
    model, rows = shared_model(routing), [random_ids(length, seed=length).tolist() for length in (1, 7, 40)]
    ids, mask = left_padded(rows)
    lone = [model.generate(torch.tensor([row]), **NEW)[0, -10:].tolist() for row in rows]
    assert model.generate(ids, attention_mask=mask, **NEW)[:, -10:].tolist() == lone


def test_cached_beams_equal_uncached_beams(routing):
    model, ids, beams = shared_model(routing), random_ids(2, 3), {"num_beams": 3, "num_return_sequences": 2}
    assert model.generate(ids, **NEW, **beams).tolist() == model.generate(ids, use_cache=False, **NEW, **beams).tolist()


def test_continuing_from_a_cache(routing):
    model, ids = shared_model(routing), random_ids(1, 14)
    cache = model(ids[:, :9], plan=model.make_plan(ids)).cache
    assert model.generate(ids, cache=cache, **NEW).tolist() == model.generate(ids, **NEW).tolist()


def test_generation_is_causal_in_training_mode():
    model, ids = new_model("both"), random_ids(1, 9)
    expected = model.generate(ids, **NEW)
    assert model.train().generate(ids, **NEW).tolist() == expected.tolist()


def test_a_static_cache_is_refused():
    with pytest.raises(UsageError, match="static"):
        shared_model("depth").generate(random_ids(1, 3), cache_implementation="static", **NEW)
