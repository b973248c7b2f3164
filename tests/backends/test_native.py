"""What only the native backend promises: its weight formats, and the same bits in any company."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import documents, new_model, random_ids, run_python, saved_model, shared_engine, torch_scores

import bypath
from bypath.backends.cpu.formats import weight_format
from bypath.engine.backend import Chunk
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError

FORMATS = ["f32", "int8", "int4"]
BLOCK_FORMATS = ["int4b", "int5", "int6", "int8b"]
ODD_SIZES = [(8, 2, 90), (56, 12, 83), (96, 80, 130), (200, 64, 1000)]


def odd_model(routing, sizes):
    fields = dict(zip(("hidden_size", "head_dim", "vocab_size"), sizes))
    if routing == "delta":  # a quarter of its narrowest head would be no whole pair
        fields["head_dim"] = max(8, fields["head_dim"])
    return new_model(routing, **fields, initializer_range=0.5 / sizes[0] ** 0.5)


def most_error(routing):
    """Rounding the torch model's weights and inputs to int8 costs up to 0.03, or 0.065 in these. A wrong layout, 1."""
    return 0.13 if routing in ("delta", "windows") else 0.05


def relative_error(model, weights, folder):
    model.save_pretrained(folder)
    context, continuation = random_ids(9).tolist(), random_ids(60, seed=1).tolist()
    expected = torch_scores(model, context, continuation)
    errors = torch.tensor(bypath.Engine(folder, weights).score(context, continuation)) - expected
    return errors.abs().mean() / expected.std()


@pytest.mark.parametrize("sizes", ODD_SIZES)
def test_int8_scores_stay_close_at_odd_shapes(native_routing, tmp_path, sizes):
    assert relative_error(odd_model(native_routing, sizes), "int8", tmp_path) < most_error(native_routing)


@pytest.mark.parametrize(
    ("weights", "sizes"),
    [*(("int4b", sizes) for sizes in ODD_SIZES), *((each, ODD_SIZES[2]) for each in BLOCK_FORMATS[1:])],
)
def test_a_block_format_is_as_close_as_int8_on_weights_that_need_no_rounding(native_routing, tmp_path, weights, sizes):
    """They use all of the format's levels, where padding the heads does not move the blocks."""
    model, zero_point = odd_model(native_routing, sizes), weight_format(weights).zero_point
    for name, parameter in model.named_parameters():
        if name.endswith("differences"):  # an expert's matrix is the sum
            parameter.data.zero_()
        elif "o_proj" in name:
            parameter.data = parameter.sign() * parameter.std() * (parameter.abs() > parameter.std() / 2)
        elif "_proj" in name and parameter.ndim > 1:
            blocks = F.pad(parameter.data, (0, -parameter.shape[-1] % 32)).unflatten(-1, (-1, 32))
            steps = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -zero_point
            levels = (blocks / steps).round().clamp(max=zero_point - 1)
            parameter.data = (levels * steps).flatten(-2)[..., : parameter.shape[-1]].contiguous()
    assert relative_error(model, weights, tmp_path) < most_error(native_routing)


@pytest.mark.parametrize("weights", FORMATS)
@given(context=documents(), start=documents(), later=documents())
def test_a_later_token_never_changes_a_score(native_routing, weights, context, start, later):
    engine = shared_engine(native_routing, weights)
    assert engine.score(context, start + later)[: len(start)] == engine.score(context, start)


@pytest.mark.parametrize("weights", FORMATS)
@given(prompts=st.lists(documents(1, 150), min_size=2, max_size=9))
def test_neighbours_and_threads_change_no_token(native_routing, weights, prompts):
    together = shared_engine(native_routing, weights).generate(prompts, 8, temperature=1.0, seed=3)
    lone = [shared_engine(native_routing, weights, threads=1).generate([prompt], 8, 1.0, 3)[0] for prompt in prompts]
    assert [completion.token_ids for completion in together] == [completion.token_ids for completion in lone]


@pytest.mark.parametrize("weights", FORMATS)
def test_shared_work_gives_the_bits_of_one_thread(tmp_path, monkeypatch, weights):
    """Wide enough that every stage is split between the threads, which may be more than this machine's cores."""
    monkeypatch.setattr("bypath.backends.cpu.start.usable_cores", lambda: 8)
    sizes = {"hidden_size": 320, "intermediate_size": 1100, "head_dim": 64, "expert_intermediate_size": 200}
    new_model("both", **sizes, initializer_range=0.03).save_pretrained(tmp_path)
    one, prompt = bypath.Engine(tmp_path, weights, 1), random_ids(200).tolist()
    tokens = one.generate([prompt], 60)[0].token_ids
    for threads in (2, 3, 7):
        runtime = Runtime(tmp_path, weights, threads)
        runtime.finish([made := runtime.generation(prompt, 60, np.argmax), scored := runtime.scoring(prompt, tokens)])
        assert runtime.backend.runner.threads == threads
        assert (made.tokens[200:], scored.logprobs) == (tokens, one.score(prompt, tokens))


@pytest.mark.parametrize("routing", ["both", "skipping", "moe"])
def test_each_further_bit_is_closer(routing, tmp_path):
    errors = [relative_error(odd_model(routing, ODD_SIZES[3]), weights, tmp_path) for weights in BLOCK_FORMATS]
    assert errors == sorted(errors, reverse=True) and errors[2] < 0.4 * errors[0] and errors[3] < 0.05


@pytest.mark.parametrize("sizes", ODD_SIZES[1::2])
def test_rotated_int8_scores_stay_close_at_odd_shapes(native_routing, tmp_path, sizes):
    assert relative_error(odd_model(native_routing, sizes), "int8r", tmp_path) < 0.05


def test_rotation_takes_the_harm_out_of_outlying_channels(tmp_path):
    model = new_model("dense", hidden_size=64, initializer_range=0.08, tie_word_embeddings=True)
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[::32] *= 20
        for linear in (layer.mlp.gate_proj, layer.mlp.up_proj):
            linear.weight.data[:, ::32] /= 20
    assert relative_error(model, "int8r", tmp_path) < 0.8 * relative_error(model, "int8b", tmp_path)


def test_uneven_levels_are_closer_than_even_ones_and_smaller():
    weights, formats = np.random.default_rng(0).standard_normal((64, 1024), np.float32), ("int4", "int4b")
    uneven, even = (weight_format(each).quantise(weights, abs(weights)).weights(1024) - weights for each in formats)
    assert np.square(uneven).sum() < 0.9 * np.square(even).sum()
    assert weight_format("int4") is weight_format("int4n")
    assert weight_format("int4n").tile_bytes(1024) < 0.96 * weight_format("int4b").tile_bytes(1024)


@pytest.mark.parametrize("stickiness", [0, 0.2])
def test_router_logits_that_are_nan_still_choose_different_experts(tmp_path, stickiness):
    model = new_model("moe")
    model.model.layers[0].moe.router.weight.data.fill_(3e38)
    model.save_pretrained(tmp_path)
    backend = Runtime(tmp_path, threads=1).backend
    state = backend.allocate([1] * 9, 390, stickiness)
    backend.step([Chunk(state, random_ids(390).tolist(), 1)])
    assert {len(set(chosen)) for chosen in backend.routes(state).token_experts[0]} == {4}


def test_the_kv_cache_holds_values_past_the_range_of_float16(tmp_path):
    model = new_model("dense", qk_norm=False)
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e7
    model.model.layers[0].self_attn.o_proj.weight.data /= 1e7
    assert relative_error(model, "int8", tmp_path) < 0.05


@pytest.mark.parametrize(("weights", "error"), [("f32", 1e-4), ("int8r", 0.03)])
@pytest.mark.parametrize("sharpness", [0.1, 1, 3])
def test_attention_over_several_chunks(tmp_path, weights, error, sharpness):
    model = new_model("dense", max_position_embeddings=1000, num_hidden_layers=1)
    model.model.layers[0].self_attn.q_norm.weight.data *= sharpness
    model.model.layers[0].self_attn.o_proj.weight.data *= 4  # so that what attention gives is most of the result
    model.save_pretrained(tmp_path)
    ids, engine = random_ids(900).tolist(), bypath.Engine(tmp_path, weights)
    scores, expected = engine.score(ids[:1], ids[1:]), torch_scores(model, ids[:1], ids[1:])
    assert (torch.tensor(scores) - expected)[256:].abs().mean() < error * expected.std()
    for start in (255, 256, 257, 513, 898):  # each from the prefix cache, which copies whole chunks and part of one
        assert engine.score(ids[:start], ids[start : start + 2]) == scores[start - 1 : start + 1]


def test_windows_is_told_what_to_do(monkeypatch):
    folder = saved_model("dense")
    monkeypatch.setattr("bypath.engine.backend.sys", Mock(platform="win32"))
    with pytest.raises(UsageError, match="WSL"):
        bypath.Engine(folder)
    script = """
        import concurrent.futures.thread, logging, os, random
        del os.register_at_fork
        from bypath import Engine
    """
    run_python(script)
