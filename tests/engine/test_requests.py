"""Requests: what is refused, how they share the cache budget, and the text that they stream."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import VOCAB, random_ids, saved_model, shared_engine, shared_model

import bypath
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.engine.detokenizer import Detokenizer
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Sampler
from bypath.engine.scheduler import MOST_RUNNING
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
        ([[1]], {"min_p": 2}, "min_p"),
        ([[1]], {"n": 0}, "n must"),
        ([[1]], {"logprobs": -1}, "logprobs"),
        ([[1]], {"logit_bias": {VOCAB: 1}}, "logit_bias"),
        ([[1]], {"logit_bias": {1: float("inf")}}, "logit_bias"),
        ([[1]], {"presence_penalty": "1"}, "presence_penalty"),
        ([[1]], {"stop": [1]}, "stop"),
        ([[1]], {"stop": "."}, "no tokenizer.json"),
        ([[1]], {"top_k": 2, "params": bypath.SamplingParams()}, "not both"),
        ([[1], [2], []], {}, r"prompts\[2\]"),
    ],
)
def test_a_bad_request_is_refused(prompts, options, cause):
    with pytest.raises(UsageError, match=cause):
        shared_engine("both").generate(prompts, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int3"},
        {"threads": 0},
        {"context": 401},
        {"share": 0.5},
        {"stickiness": 0.2},
        {"backend": "jax"},
        {"device": "tpu"},
    ],
)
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


def test_a_small_budget_is_kept_and_changes_no_token(native_routing):
    prompts = random_ids(12, 10).tolist()
    budget = Runtime(saved_model(native_routing)).backend.cache_cost.most(150)
    runtime = Runtime(saved_model(native_routing), cache_bytes=budget)
    requests, held = [runtime.generation(prompt, 90, Sampler(1.0, seed=0)) for prompt in prompts], []

    def all_done():
        held.append(sum(request.state.nbytes for request in requests if request.state))
        return all(request.finish_reason for request in requests)

    with runtime.submitted(requests):
        runtime.run_until(all_done)
    assert 0.8 * budget < max(held) <= budget
    expected = shared_engine(native_routing).generate(prompts, 90, 1.0, 0)
    assert [request.tokens[10:] for request in requests] == [completion.token_ids for completion in expected]
    with pytest.raises(UsageError, match="cache_bytes"):
        runtime.generation([1], 200, Sampler())


@pytest.mark.parametrize(("name", "chunks"), [("dense", 4), ("depth", 1)])
def test_a_long_prompt_does_not_stop_a_running_request(name, chunks):
    """A routed block runs few of a step's tokens, so its model takes longer steps."""
    runtime = Runtime(saved_model(name))
    running, late = runtime.generation([1], 50, Sampler()), runtime.generation([2] * 390, 1, Sampler())
    with runtime.submitted([running]):
        runtime.run_until(lambda: running.predicted)
        runtime.finish([late])
        assert running.predicted == 1 + chunks  # one for each chunk of the prompt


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


def test_a_stop_string_ends_the_text_just_before_it(trained):
    engine = bypath.Engine(trained)
    (free,) = engine.generate(["The miller"], 60)
    stop = free.text[14:19]
    params = bypath.SamplingParams(60, stop=["never", stop])
    (stopped,) = engine.generate(["The miller"], params=params)
    assert (stopped.text, stopped.finish_reason) == (free.text[: free.text.index(stop)], "stop")
    assert "".join(engine.stream("The miller", params=params)) == stopped.text


def test_logprobs_are_the_models_own():
    engine = shared_engine("both", "f32")
    (done,) = engine.generate([[3, 4]], 9, 1.5, 0, logprobs=2, logit_bias={5: 3}, repetition_penalty=1.5)
    expected = (
        shared_model("both")(torch.tensor([[3, 4, *done.token_ids]]), plan_tokens=2).logits[0, 1:].log_softmax(-1)
    )
    for token, found, row in zip(done.token_ids, done.logprobs, expected[:-1], strict=True):
        assert found == pytest.approx(
            {each: row[each].item() for each in (*row.topk(2).indices.tolist(), token)}, abs=1e-4
        )
    assert engine.generate([[3, 4]], 2)[0].logprobs is None


def test_n_gives_a_flat_list_whose_first_choices_are_the_lone_ones():
    engine, prompts = shared_engine("dense"), [[1, 2], [3]]
    several = [done.token_ids for done in engine.generate(prompts, 12, 1.0, 7, n=3)]
    assert several[::3] == [done.token_ids for done in engine.generate(prompts, 12, 1.0, 7)]
    assert len(set(map(tuple, several))) == 6


def test_penalties_and_bias_reach_the_sampler():
    def tokens(**fields):
        return shared_engine("dense").generate([[1, 2]], 40, **fields)[0].token_ids

    assert len(set(tokens())) < 40 == len(set(tokens(presence_penalty=100))) == len(set(tokens(frequency_penalty=100)))
    assert tokens(logit_bias={9: 100}) == [9] * 40


def test_a_long_batch_shows_its_progress_at_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr("bypath.progress.DELAY_SECONDS", 0)
    for is_terminal in (False, True):
        monkeypatch.setattr("sys.stderr.isatty", lambda answer=is_terminal: answer)
        shared_engine("dense").generate([[1], [2]], 2)
        assert ("Generating" in capsys.readouterr().err) == is_terminal


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_closed_engine_has_no_threads_and_says_so(trained, backend):
    before = set(threading.enumerate())
    with bypath.Engine(trained, backend=backend) as engine:
        stream = engine.stream("The", 200)
        next(stream)
    for thread in set(threading.enumerate()) - before:
        thread.join(30 if thread.name.startswith("bypath") else 0)
        assert not (thread.name.startswith("bypath") and thread.is_alive())
    engine.close()
    for use in (lambda: list(stream), lambda: engine.generate(["The"]), lambda: engine.score([1], [2])):
        with pytest.raises(UsageError, match="closed"):
            use()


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
        ({"temperature": 1, "min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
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
