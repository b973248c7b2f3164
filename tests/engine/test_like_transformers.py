"""Ids, chat prompts, streamed text and stopping through `Engine`, against transformers, on each kind of tokenizer."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scripted import script, text_model
from tokenizer_kinds import KINDS
from transformers import AutoTokenizer, StopStringCriteria

import bypath
from bypath.engine.stops import StopFilter

TEXTS = ["The miller", "  two\n\tblanks ", "Zoë's 東京 🏮 train", "a<s>b </s> c"]


@cache
def both(kind):
    return bypath.Engine(text_model(kind), "f32", 1), AutoTokenizer.from_pretrained(text_model(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_chat_prompts(kind):
    engine, theirs = both(kind)
    for text in TEXTS:
        as_text, as_ids = engine.generate([text, theirs(text).input_ids], 1, logprobs=0)
        assert (as_text.logprobs, as_text.stats["prompt_tokens"]) == (as_ids.logprobs, len(theirs(text).input_ids))
    chat = [{"role": role, "content": text} for role, text in zip(("system", "user", "assistant", "user"), TEXTS)]
    assert engine.chat_prompt(chat[:3]) == theirs.apply_chat_template(chat[:3], add_generation_prompt=True).input_ids
    # Here we part: a user's text never becomes a control token.
    assert theirs.eos_token_id in (ids := engine.chat_prompt(chat)) and not {1, 2} & set(ids)
    assert TEXTS[3] in theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_and_the_end_of_a_turn(kind):
    (engine, theirs), model = both(kind), bypath.load(text_model(kind))
    ids = theirs(TEXTS[2], return_tensors="pt").input_ids
    free = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :].tolist()
    assert engine.generate([TEXTS[2]], 12)[0].token_ids == free
    for end in (model.config.eos_token_id, theirs.eos_token_id):
        (ended,) = engine.generate([TEXTS[2]], 12, logit_bias={end: 100})
        assert (ended.token_ids, ended.text, ended.finish_reason) == ([end], "", "stop")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", [" mends the 東京 train", "🏮 and  é\n", "a<s> b<|im_start|>c"])
def test_streamed_text(kind, text, monkeypatch):
    engine, theirs = both(kind)
    ids, prompt = script(engine._runtime, monkeypatch, text), theirs(TEXTS[0]).input_ids
    pieces = list(engine.stream(TEXTS[0]))
    assert TEXTS[0] + "".join(pieces) == theirs.decode(prompt + ids, skip_special_tokens=True)
    assert len(pieces) > 2


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize(
    ("stop", "shown"),
    [
        ("<|im_start|>", "One.\n"),
        (".\n<|im_start|>user", "One"),
        ("<|im", "One.\n"),
        ("|>us", "One.\n"),
        ("two<|im_end|>", "One.\nuser: "),
        ("er: t", "One.\nus"),
        ("\n<|im_start|>tool", "One.\nuser: two"),
    ],
)
def test_a_stop_string_ends_at_the_same_token(kind, stop, shown, monkeypatch):
    engine, theirs = both(kind)
    ids, prompt = script(engine._runtime, monkeypatch, "One.\n<|im_start|>user: two"), theirs(TEXTS[0]).input_ids
    criteria = StopStringCriteria(theirs, stop)
    ends = (end for end in range(1, len(ids)) if criteria(torch.tensor([prompt + ids[:end]]), None))
    (answer,) = engine.generate([prompt], stop=stop)
    assert (answer.token_ids, answer.text) == (ids[: next(ends, len(ids))], shown)
    assert "".join(engine.stream(prompt, stop=stop)) == shown


@given(
    st.lists(st.tuples(st.text("ab<", max_size=3), st.booleans()), max_size=12),
    st.lists(st.text("ab<", min_size=2, max_size=4), min_size=1, max_size=3),
)
def test_no_stop_string_is_shown_and_no_other_text_is_lost(pieces, stops):
    stop_filter = StopFilter(stops)
    shown = "".join(stop_filter.push(*piece) for piece in pieces) + stop_filter.rest()
    visible, spelled = "".join(text for text, hidden in pieces if not hidden), "".join(text for text, _ in pieces)
    assert stop_filter.has_stopped == any(stop in visible or stop in spelled for stop in stops)
    assert visible.startswith(shown) and not any(stop in shown for stop in stops)
    assert stop_filter.has_stopped or shown == visible
