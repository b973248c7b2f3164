"""Requests: what is refused, how they share the cache budget, and the text that they stream."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import VOCAB, random_ids, saved_model, shared_engine

import bypath
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.engine.detokenizer import Detokenizer
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Sampler
from bypath.engine.scheduler import MOST_RUNNING
from bypath.engine.sequence import slot_bytes
from bypath.errors import UsageError


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([[VOCAB]], {}, "outside the vocabulary"),
        ([[-1]], {}, "outside the vocabulary"),
        ([[1.5]], {}, "outside the vocabulary"),
        ([[]], {}, "empty"),
        ([[1] * 400], {}, "fills the context"),
        ([[1] * 401], {}, "past the context"),
        ([1, 2], {}, "list of token ids"),
        ("text", {}, "list of prompts"),
        (["text"], {}, "no tokenizer.json"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"top_p": 0}, "top_p"),
        ([[1]], {"top_k": 0}, "top_k"),
    ],
)
def test_a_bad_request_is_refused(prompts, options, cause):
    with pytest.raises(UsageError, match=cause):
        shared_engine("both").generate(prompts, **options)


@pytest.mark.parametrize("options", [{"weights": "int3"}, {"threads": 0}, {"context": 401}, {"share": 0.5}])
def test_a_bad_setting_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        bypath.Engine(saved_model("dense"), **options)


def test_scoring_needs_a_context_and_room():
    engine = shared_engine("both")
    assert engine.score([1], []) == []
    assert len(engine.score([1] * 200, [2] * 201)) == 201
    for context, continuation, cause in (([], [1], "empty"), ([1] * 200, [2] * 202, "do not fit")):
        with pytest.raises(UsageError, match=cause):
            engine.score(context, continuation)


def test_generation_ends_with_the_context():
    (completion,) = shared_engine("both").generate([[1] * 395], 50)
    assert (len(completion.token_ids), completion.finish_reason) == (5, "length")


def test_a_small_budget_is_kept_and_changes_no_token(routing):
    prompts = random_ids(12, 10).tolist()
    slots = 150 * 3
    runtime = Runtime(saved_model(routing), cache_bytes=slots * slot_bytes(Runtime(saved_model(routing)).model))
    requests, held = [runtime.generation(prompt, 90, Sampler(1.0, seed=0)) for prompt in prompts], []

    def all_done():
        held.append(sum(request.sequence.lengths.sum() for request in requests if request.sequence))
        return all(request.finish_reason for request in requests)

    with runtime.submitted(requests):
        runtime.run_until(all_done)
    assert 0.8 * slots < max(held) <= slots
    expected = shared_engine(routing).generate(prompts, 90, 1.0, 0)
    assert [request.tokens[10:] for request in requests] == [completion.token_ids for completion in expected]
    with pytest.raises(UsageError, match="cache_bytes"):
        runtime.generation([1], 200, Sampler())


def test_a_long_prompt_does_not_stop_a_running_request():
    runtime = Runtime(saved_model("both"))
    running, late = runtime.generation([1], 50, Sampler()), runtime.generation([2] * 390, 1, Sampler())
    with runtime.submitted([running]):
        runtime.run_until(lambda: running.predicted)
        runtime.finish([late])
        assert running.predicted == 1 + 4  # one for each chunk of the prompt


def test_a_stream_gives_the_text_of_generate_and_frees_its_place(trained):
    engine = bypath.Engine(trained)
    (completion,) = engine.generate(["The miller"], 200, 1.0, 0)
    pieces = list(engine.stream("The miller", 200, 1.0, 0))
    assert len(pieces) > 20
    assert "".join(pieces) == completion.text == read_tokenizer(trained).decode(completion.token_ids)
    stream = engine.stream("A heron", 200)
    next(stream)
    stream.close()
    assert not engine._runtime.scheduler.running


@given(text=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd"), max_size=30))
def test_no_character_is_split(trained, text):
    tokenizer, text = read_tokenizer(trained), text + "ü語🙂"
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("A").ids)
    assert "".join(map(detokenizer.push, tokenizer.encode(text).ids)) == text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
@pytest.mark.parametrize("places", [[0, 1, 2, 3], [5, 700, 701, 2999]])
def test_sampling_follows_its_distribution(options, expected, places):
    logits = np.full(places[-1] + 1, -40, np.float32)
    logits[places] = np.log([0.1, 0.4, 0.2, 0.3])
    sample = Sampler(**options, seed=0)
    shares = np.bincount([sample(logits) for _ in range(3000)], minlength=len(logits))[places] / 3000
    assert shares == pytest.approx(expected, abs=0.03)
    assert (shares > 0).tolist() == [share > 0 for share in expected]


def test_a_wide_nucleus_is_found_whole():
    sample = Sampler(1, top_p=0.5, seed=0)
    drawn = {sample(np.linspace(0, -0.001, 400, dtype=np.float32)) for _ in range(3000)}
    assert drawn == set(range(200))


def test_a_cancelled_request_leaves_the_queue_of_a_full_batch():
    runtime = Runtime(saved_model("dense"))
    requests = [runtime.generation([1], 9, lambda logits: 1) for _ in range(MOST_RUNNING + 3)]
    with runtime.submitted(requests):
        runtime.scheduler.step()
        requests[-2].finish_reason = "cancelled"
        runtime.scheduler.step()
        assert list(runtime.scheduler.waiting) == [requests[-3], requests[-1]]
