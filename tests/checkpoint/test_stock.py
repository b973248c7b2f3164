"""Every stock architecture against a tiny random model of transformers' own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from stock_models import MOES, STOCK, save_stock
from support import DENSE, TRACKED, changed_names, check_taken_or_refused, close, edit_json, new_model, random_ids
from transformers import AutoConfig, AutoModelForCausalLM

import bypath
from bypath.checkpoint.arch import read_architecture
from bypath.checkpoint.tokenizer import copy_tokenizer
from bypath.errors import UsageError
from bypath.tensors import model_tensors


@pytest.mark.parametrize("name", STOCK)
def test_logits_match_transformers(tmp_path, name):
    stock, ids = save_stock(tmp_path, STOCK[name][0], **STOCK[name][1]), random_ids(2, 70)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected = stock(ids).logits
    close(bypath.load(tmp_path)(ids).logits, expected)
    scores = bypath.Engine(tmp_path, "f32").score(ids[0, :1], ids[0, 1:])
    close(torch.tensor(scores), expected[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0], 1e-4)


@pytest.mark.parametrize("published", [True, False])
@pytest.mark.parametrize("kind", MOES)
def test_a_moe_matches_transformers_in_both_tensor_layouts(tmp_path, kind, published):
    stock, prompt = save_stock(tmp_path, kind, published, **MOES[kind], eos_token_id=None), random_ids(1, 9)
    assert ("experts.gate_up_proj" in (tmp_path / "model.safetensors.index.json").read_text()) != published
    ids = stock.generate(prompt, max_new_tokens=64, do_sample=False)
    logits, tokens = stock(ids).logits, ids[0, 9:]
    close(bypath.load(tmp_path)(ids).logits, logits, 1e-4)
    for backend in ("native", "torch"):
        (done,) = bypath.Engine(tmp_path, "f32", backend=backend).generate(prompt.tolist(), 64, logprobs=0)
        assert done.token_ids == tokens.tolist()
        found = torch.tensor([each[token] for each, token in zip(done.logprobs, done.token_ids)])
        close(found, logits[0, 8:-1].log_softmax(-1).gather(1, tokens[:, None])[:, 0], 1e-4)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_lfm2_matches_transformers_with_drafts_and_the_prefix_cache(tmp_path, backend, monkeypatch):
    stock = save_stock(tmp_path, "lfm2", **STOCK["lfm2"][1], eos_token_id=None)
    engine, first = bypath.Engine(tmp_path, "f32", backend=backend), random_ids(150).tolist()

    def greedy(prompt):
        return stock.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)[0].tolist()

    def propose(drafter, tokens, most, cost):
        return [*expected[len(tokens) :][:3], 0, 0][:most]  # the end of each draft is rejected

    monkeypatch.setattr("bypath.engine.drafts.Drafter.propose", propose)
    # A first prompt, the next turn, and a branch from further back than any recent state.
    for prompt, cached in ((first, 0), ([*greedy(first), 5, 6], 179), ([*first[:70], 5, 6], 64)):
        expected = greedy(prompt)
        (done,) = engine.generate([prompt], 30, logprobs=0)
        assert (prompt + done.token_ids, done.stats["cached_tokens"]) == (expected, cached)
        assert (done.stats["accepted_draft_tokens"] > 15) == (backend == "native")  # torch takes no drafts
        logprobs = stock(torch.tensor([expected])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        found = torch.tensor([each[token] for each, token in zip(done.logprobs, done.token_ids)])
        close(found, logprobs[range(30), done.token_ids], 1e-4)


def test_lfm2_trains_on_and_keeps_its_layers(tmp_path, trained_dense, text_file, command):
    save_stock(tmp_path / "stock", "lfm2", **STOCK["lfm2"][1], vocab_size=320)
    copy_tokenizer(trained_dense, tmp_path / "stock")
    flags = [f"--data={text_file}", "--steps=2", "--set=row_length=32", "--set=batch_rows=2", "--set=compile=false"]
    command("train", f"--from={tmp_path / 'stock'}", f"--out={tmp_path / 'run'}", *flags)
    before, after = (bypath.load(tmp_path / name) for name in ("stock", "run"))
    assert (after.config.layer_mixers, after.config.format_version) == (before.config.layer_mixers, 7)
    assert "model.layers.0.mixer.conv.weight" in changed_names(after, before.state_dict())
    command("export", tmp_path / "run", "--format=hf", f"--out={tmp_path / 'hf'}")
    ids = random_ids(1, 9)
    close(AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(ids).logits, after(ids).logits)


@pytest.mark.parametrize("kind", sorted({*(kind for kind, _ in STOCK.values()), *MOES}))
def test_a_setting_that_is_left_out_has_transformers_default(kind):
    least = {"vocab_size": 60000, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 32}
    ours = read_architecture(least | {"model_type": kind})
    theirs = read_architecture(AutoConfig.for_model(kind, **least).to_dict())
    assert vars(ours.config) == vars(theirs.config)
    assert ours.config.format_version < 7  # no layer is recurrent by default
    assert {name: ours.settings[name] for name in ours.defaults.keys() - {"sliding_window", "rope_theta"}}.items() <= (
        theirs.settings | {"mlp_only_layers": None}
    ).items()


@pytest.mark.parametrize(
    "options", [{}, TRACKED | {"qkv_bias": True, "output_bias": True, "qk_norm_across_heads": True}]
)
def test_a_spec_lists_the_tensors_of_the_torch_model(routing, options):
    model = new_model(routing, **options)
    tensors = model_tensors(model.config.spec())
    assert {name: each.shape for name, each in tensors.items()} == {
        name: [*each.shape] for name, each in model.state_dict().items()
    }
    assert all(tensors[name].is_exact for name, _ in model.named_buffers())


def test_token_routers_stay_in_float32(tmp_path):
    save_stock(tmp_path, "mixtral", **MOES["mixtral"])
    moe = bypath.load(tmp_path, dtype="bfloat16").model.layers[0].moe
    assert (moe.router.weight.dtype, moe.gate_proj.dtype) == (torch.float32, torch.bfloat16)


def test_a_cache_stops_growing_at_its_window(tmp_path):
    stock, ids = save_stock(tmp_path, "mistral", sliding_window=16), random_ids(1, 330)
    model, cache = bypath.load(tmp_path), None
    for chunk in ids.split(30, 1):
        cache = model(chunk, cache=cache).cache
    assert max(max(cache.slot_counts())) < 16 + 128 + 30
    cache.crop(-64)
    close(model(ids[:, -64:], cache=cache).logits, stock(ids).logits[:, -64:], 1e-4)
    with pytest.raises(UsageError, match="can go back only"):
        cache.crop(-200)


def test_a_tied_pair_may_be_stored_as_the_head(tmp_path):
    stock, ids = save_stock(tmp_path, "llama", tie_word_embeddings=True), random_ids(1, 9)
    tensors = {name: each for name, each in stock.state_dict().items() if "embed_tokens" not in name}
    save_file(tensors, tmp_path / "model.safetensors")
    close(bypath.load(tmp_path)(ids).logits, stock(ids).logits)


def test_a_head_that_differs_wins_over_a_config_that_says_tied(tmp_path):
    save_stock(tmp_path, "llama", tie_word_embeddings=False)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    ids = random_ids(1, 9)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    close(bypath.load(tmp_path)(ids).logits, logits)
    scores = bypath.Engine(tmp_path, "f32").score(ids[0, :1], ids[0, 1:])
    close(torch.tensor(scores), logits[0, :-1].log_softmax(-1)[range(8), ids[0, 1:]], 1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_dropout": 0.1},
        {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0, "layer_types": None},
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3, "layer_types": None},
        {"use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 0, "layer_types": None},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}},
    ],
    ids=str,
)
def test_a_setting_that_changes_no_logit_is_not_refused(tmp_path, changes):
    save_stock(tmp_path, "qwen3")
    edit_json(tmp_path / "config.json", **changes)
    ids = random_ids(1, 30)
    close(bypath.load(tmp_path)(ids).logits, AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits)


ODD_VALUES = st.sampled_from([None, -1, 0, 1.5, 10**30, "", "bf16", [], [[0]], {}, {"a": 1}, True, float("nan")])


@pytest.mark.parametrize("kind", ["llama", "qwen3", "lfm2", *MOES])
def test_any_value_in_a_config_is_taken_or_refused_by_a_message(kind):
    stored = AutoConfig.for_model(kind, **DENSE | {"hidden_size": 48} | MOES.get(kind, {})).to_dict()

    @settings(max_examples=80)
    @given(st.sampled_from(sorted(stored)), ODD_VALUES)
    def check(name, value):
        check_taken_or_refused(stored | {name: value})

    check()


def test_any_id_in_a_list_ends_the_text(tmp_path):
    save_stock(tmp_path, "llama", eos_token_id=None)
    (free,) = bypath.Engine(tmp_path, "f32").generate([[4, 5]], 6)
    stop = free.token_ids[3]
    edit_json(tmp_path / "generation_config.json", eos_token_id=[0, stop])
    expected = free.token_ids[: free.token_ids.index(stop) + 1]
    (stopped,) = bypath.Engine(tmp_path, "f32").generate([[4, 5]], 6)
    assert (stopped.token_ids, stopped.finish_reason) == (expected, "stop")
    assert bypath.load(tmp_path).generate(torch.tensor([[4, 5]]), max_new_tokens=6)[0, 2:].tolist() == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"partial_rotary_factor": 0.5, "rope_parameters": None}, "partial_rotary_factor"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2.0, "rope_theta": 100.0}}, "longrope"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gpt2"}, "gpt2"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(tmp_path, changes, cause):
    save_stock(tmp_path, "qwen3")
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UsageError, match=cause):
        bypath.load(tmp_path)
