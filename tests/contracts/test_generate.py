"""transformers' `generate`, whose private hooks we rely on."""

import pytest
import torch
from support import (
    DENSE,
    GOLDEN,
    ROUTINGS,
    VARIANTS,
    close,
    left_padded,
    new_model,
    random_ids,
    run_example,
    shared_model,
)
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM, TextIteratorStreamer, pipeline

import bypath
from bypath.errors import UsageError

NEW = {"max_new_tokens": 10, "pad_token_id": 0, "eos_token_id": None}


@pytest.fixture(scope="module", params=[*ROUTINGS, *VARIANTS])
def model(request):
    return shared_model(request.param) if request.param in ROUTINGS else bypath.load(GOLDEN / request.param)


def prompt(model, length):
    """It repeats, so that prompt lookup finds drafts."""
    return random_ids(1, 4).repeat(1, 5)[:, :length] % model.config.vocab_size


@pytest.mark.parametrize("length", [1, 3, 20])
@pytest.mark.parametrize("way", ["uncached", "chunked", "lookup", "assisted"])
def test_every_way_of_decoding_gives_greedy_tokens(model, way, length):
    ids = prompt(model, length)
    options = {
        "uncached": {"use_cache": False},
        "chunked": {"prefill_chunk_size": 2},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "assisted": {"assistant_model": shared_model("both", seed=1, vocab_size=model.config.vocab_size)},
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


@pytest.mark.parametrize("length", [1, 3, 20])
def test_cached_beams_equal_uncached_beams(model, length):
    ids, beams = (
        torch.cat([prompt(model, length), prompt(model, length) // 2 + 1]),
        {"num_beams": 3, "num_return_sequences": 2},
    )
    assert model.generate(ids, **NEW, **beams).tolist() == model.generate(ids, use_cache=False, **NEW, **beams).tolist()


@pytest.mark.parametrize("chunk", [None, 2])
def test_continuing_from_a_cache(routing, chunk):
    model, ids = shared_model(routing), random_ids(1, 14)
    cache = model(ids[:, :9], plan=model.make_plan(ids)).cache
    assert (
        model.generate(ids, cache=cache, prefill_chunk_size=chunk, **NEW).tolist()
        == model.generate(ids, **NEW).tolist()
    )


def test_generation_is_causal_in_training_mode():
    model, ids = new_model("both"), random_ids(1, 9)
    expected = model.generate(ids, **NEW)
    assert model.train().generate(ids, **NEW).tolist() == expected.tolist()


def test_as_a_draft_it_changes_nothing_of_a_stock_target(routing):
    target, ids = Qwen3ForCausalLM(Qwen3Config(**DENSE)).eval(), random_ids(1, 3)
    drafted = target.generate(ids, assistant_model=shared_model(routing), **NEW)
    assert drafted.tolist() == target.generate(ids, **NEW).tolist()


def test_left_padded_rows_take_the_routes_and_plan_of_lone_ones():
    model, rows = shared_model("both"), [random_ids(length, seed=length).tolist() for length in (1, 7, 40)]
    ids, mask = left_padded(rows)
    batch = model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **NEW).cache
    for at, row in enumerate(rows):
        lone = model.generate(torch.tensor([row]), return_dict_in_generate=True, **NEW).cache
        assert batch.plan.experts[at].tolist() == lone.plan.experts[0].tolist()
        for ours, theirs in zip(batch.layers, lone.layers):
            assert (ours.rows[at].columns - (40 - len(row))).tolist() == theirs.rows[0].columns.tolist()


def test_several_samples_come_from_their_own_prompts_plan(routing):
    model, ids = shared_model(routing), random_ids(2, 3)
    options = {"do_sample": True, "num_return_sequences": 3, "return_dict_in_generate": True, "output_logits": True}
    out = model.generate(ids, **options, **NEW)
    assert len(out.sequences.unique(dim=0)) == 6
    close(torch.stack(out.logits, 1), model(out.sequences, plan_tokens=3).logits[:, 2:-1], 1e-4)


def test_hidden_states_come_back(routing):
    model = shared_model(routing)
    out = model.generate(random_ids(1, 6), output_hidden_states=True, return_dict_in_generate=True, **NEW)
    whole = model(out.sequences[:, :-1], plan_tokens=6, output_hidden_states=True).hidden_states
    assert len(whole) == model.config.num_hidden_layers + 1
    close(tuple(torch.cat(steps, 1) for steps in zip(*out.hidden_states)), whole, 1e-4)


def test_a_cache_that_lost_its_plan_needs_the_whole_text():
    model, ids = shared_model("both"), random_ids(1, 9)
    caches = [model(ids[:, :4]).cache for _ in range(2)]
    for cache in caches:
        cache.crop(-1)
    assert torch.equal(model.generate(ids, cache=caches[0], **NEW), model.generate(ids, **NEW))
    with pytest.raises(UsageError, match="cropped"):
        model.generate(ids[:, 3:], attention_mask=torch.ones_like(ids), cache=caches[1], **NEW)


def test_beams_continue_from_a_cache(routing):
    model, ids = shared_model(routing), random_ids(2, 14)
    cache = model(ids[:, :9], plan=model.make_plan(ids)).cache
    assert torch.equal(model.generate(ids, cache=cache, num_beams=2, **NEW), model.generate(ids, num_beams=2, **NEW))


def test_a_cache_selects_rows_with_their_routes_and_plans(routing):
    model, ids, kept = shared_model(routing), random_ids(3, 12), torch.tensor([2, 0])
    cache = model(ids[:, :9]).cache
    cache.batch_select_indices(kept)
    close(model(ids[kept, 9:], cache=cache).logits, model(ids[kept]).logits[:, 9:], 1e-4)


def test_a_streamer_and_a_pipeline_give_the_engines_text(trained):
    prompts, tokenizer = (
        ["A heron", "The old ferry carries seven"],
        AutoTokenizer.from_pretrained(trained, padding_side="left", pad_token="<|endoftext|>"),
    )
    expected = [each.text for each in bypath.Engine(trained, "f32").generate(prompts, 12)]
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    bypath.load(trained).generate(**tokenizer(prompts[0], return_tensors="pt"), max_new_tokens=12, streamer=streamer)
    assert "".join(streamer) == expected[0]
    write = pipeline("text-generation", str(trained), tokenizer=tokenizer, device="cpu")
    answers = write(prompts, max_new_tokens=12, do_sample=False, return_full_text=False, batch_size=2)
    assert [each[0]["generated_text"] for each in answers] == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_implementation": "static"}, "static"),
        ({"cache_implementation": "quantized"}, "quantized"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(options, cause):
    with pytest.raises(UsageError, match=cause):
        shared_model("depth").generate(random_ids(1, 3), **options, **NEW)


@pytest.mark.parametrize("way", ["prompt_lookup_num_tokens", "assistant_model"])
def test_drafts_cannot_continue_from_a_cache(way):
    model, ids = shared_model("both"), random_ids(1, 12)
    option = {way: shared_model("depth") if way == "assistant_model" else 2}
    with pytest.raises(UsageError, match="from a cache"):
        model.generate(ids, cache=model(ids[:, :8]).cache, **option, **NEW)


def test_the_example(trained, capsys):
    run_example("generate", trained)
    assert capsys.readouterr().out.count("The miller ") >= 3
