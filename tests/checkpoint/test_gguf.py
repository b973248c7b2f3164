"""GGUF files as a source. The tests write them with the gguf package, from our own exports."""

import contextlib
import json
import shutil
import tracemalloc

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import MOE, SHAPE, as_architecture, dequantised, exported, rewritten
from hypothesis import given, settings
from hypothesis import strategies as st
from support import close, new_model, prose, random_ids, run_python, torch_scores
from tokenizer_kinds import CHATML, save_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import bypath
from bypath.checkpoint.source import generation_settings, open_source, stop_ids
from bypath.checkpoint.tokenizer import copy_tokenizer, read_tokenizer
from bypath.errors import UsageError
from bypath.export.run import export

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
KINDS = {
    "llama": {"qkv_bias": True, "output_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "llama 3": {
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192},
        "max_position_embeddings": 9000,
    },
    "qwen3": {"qk_norm": True, "tie_word_embeddings": True},
    "mixtral": MOE,
    "granitemoe": MOE | {"embedding_scale": 3.0},
    "qwen3moe": MOE | {"qk_norm": True},
    "qwen2moe": MOE | {"normalise_top_k": False, "shared_expert_intermediate_size": 32, "shared_expert_gate": True},
    "olmoe": MOE | {"qk_norm": True, "qk_norm_across_heads": True, "normalise_top_k": False, "num_key_value_heads": 2},
}
TEXT = prose(3) + "  It's 2026,\t<|im_end|> isn't it?\n\n"
IDS = random_ids(1, 30)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = save_tokenizer("byte level", tmp_path_factory.mktemp("plain"), chat_template=CHATML)
    return exported(new_model("dense", **SHAPE), folder)


def quantising(kind):
    return lambda name, data: (data, None) if data.ndim < 2 or "_inp" in name else (gguf.quantize(data, kind), kind)


@pytest.mark.parametrize("kind", KINDS)
def test_each_architecture_comes_back(tmp_path, kind):
    model = new_model("dense", **SHAPE | KINDS[kind])
    close(bypath.load(exported(model, tmp_path))(IDS).logits, model(IDS).logits, 1e-4)


def test_granites_multipliers_and_qwen2s_rotation_are_transformers(tmp_path):
    fields = {name: value for name, value in SHAPE.items() if name != "qk_norm"}
    scales = {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.2,
        "logits_scaling": 2.0,
    }
    keys = {"embedding_scale": 3.0, "attention.scale": 0.1, "residual_scale": 0.2, "logit_scale": 2.0}
    source = exported(model := new_model("dense", **SHAPE), tmp_path)
    granite = AutoModelForCausalLM.from_config(AutoConfig.for_model("granite", **fields | scales))
    granite.load_state_dict(model.state_dict())
    close(bypath.load(as_architecture(source, "granite", keys))(IDS).logits, granite(IDS).logits, 1e-4)

    def unpermuted(name, data):
        is_rotated = "attn_q" in name or "attn_k" in name
        return data.reshape(-1, 16, 2, 64).swapaxes(1, 2).reshape(data.shape) if is_rotated else data, None

    close(bypath.load(as_architecture(source, "qwen2", {}, encode=unpermuted))(IDS).logits, model(IDS).logits, 1e-4)


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.F16, Type.BF16, Type.Q4_1])
def test_the_files_own_weights_are_kept(tmp_path, kind):
    path = rewritten(
        exported(new_model("dense", **SHAPE | MOE), tmp_path), tmp_path / "q.gguf", encode=quantising(kind)
    )
    expected = bypath.load(dequantised(path, tmp_path / "f32.gguf"))
    close(bypath.load(path).state_dict(), expected.state_dict(), 0)
    if kind in (Type.Q4_0, Type.Q8_0):
        context, rest = IDS[0, :5].tolist(), IDS[0, 5:].tolist()
        scores = torch.tensor(bypath.Engine(path, threads=1).score(context, rest))
        assert (scores - torch_scores(expected, context, rest)).abs().median() < 0.01


def test_a_file_of_floats_runs_in_the_closest_format_of_eight_bits(plain):
    usual, rotated, by_rows = (
        bypath.Engine(plain, weights).score([1], IDS[0].tolist()) for weights in (None, "int8r", "int8")
    )
    assert usual == rotated != by_rows


@pytest.mark.parametrize(("precision", "kind", "error"), [("q8_0", Type.Q8_0, 0.01), ("Q4_0", Type.Q4_0, 0.1)])
def test_an_export_can_be_quantised(tmp_path, precision, kind, error):
    path = exported(model := new_model("dense", **SHAPE | MOE), tmp_path, precision)
    types = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}
    wanted = {"output": Type.Q8_0, "blk.1.ffn_up_exps": kind, "blk.0.attn_q": kind, "blk.0.ffn_gate_inp": Type.F32}
    assert {name: types[name + ".weight"] for name in wanted} == wanted
    for name, found in bypath.load(path).named_parameters():
        assert (found - model.get_parameter(name)).norm() <= error * found.norm()


def test_a_blob_of_ollamas_has_no_suffix_and_may_hold_vision_tensors(plain, tmp_path):
    path = rewritten(plain, tmp_path / "sha256-0f", more=["v.blk.0.attn_q.weight", "mm.0.weight"])
    close(bypath.load(path).state_dict(), bypath.load(plain).state_dict(), 0)


def test_multipliers_count_only_where_llama_cpp_reads_them(plain, tmp_path):
    path = rewritten(plain, tmp_path / "m.gguf", {"llama.logit_scale": 3.0, "llama.attention.scale": 0.5})
    close(bypath.load(path).state_dict(), bypath.load(plain).state_dict(), 0)


def test_end_tokens_are_found_by_key_and_by_text(plain, tmp_path):
    tokens = gguf.GGUFReader(plain).fields["tokenizer.ggml.tokens"].contents()
    types = gguf.GGUFReader(plain).fields["tokenizer.ggml.token_type"].contents()
    first = types.index(gguf.TokenType.UNUSED)
    tokens[first : first + 4], types[first : first + 4] = ["<|file_sep|>", "<end_of_turn>", "<a>", "<b>"], [3] * 4
    metadata = {"tokens": tokens, "token_type": types, "fim_pad_token_id": first + 2, "add_eos_token": True}
    folder = open_source(
        rewritten(plain, tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": each for key, each in metadata.items()})
    )
    assert set(stop_ids(folder)) == {*stop_ids(open_source(plain)), first, first + 1, first + 2}
    assert read_tokenizer(folder).encode("A").ids[-1] == stop_ids(folder)[0]


@pytest.mark.parametrize(
    "stored",
    [
        {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.1},
        {"do_sample": False},
        {},
    ],
)
def test_settings_for_sampling_go_out_and_come_back(tmp_path, stored):
    new_model("dense", **SHAPE).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    export(str(tmp_path), "gguf", tmp_path / "m.gguf", None, False, None)
    found = generation_settings(open_source(tmp_path / "m.gguf"))
    assert {name: value for name, value in found.items() if not name.endswith("_id")} == stored


@pytest.mark.parametrize(("stops", "is_warned"), [([2, 7, 8], False), ([2, 4, 7, 8], False), ([2, 7, 8, 9], True)])
def test_an_export_keeps_its_stops_or_says_which_it_loses(plain, tmp_path, command, stops, is_warned):
    folder = shutil.copytree(plain.parent, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    printed = command("export", folder, "--format=gguf", "--out", tmp_path / "m.gguf")
    lost = sorted(set(stop_ids(folder)) - set(stop_ids(open_source(tmp_path / "m.gguf"))))
    assert bool(lost) == is_warned == (f"the ids {lost}" in printed.err)


def test_metadata_takes_memory_in_proportion_to_its_size(plain, tmp_path):
    path = rewritten(plain, tmp_path / "m.gguf", {"general.tags": ["abc"] * 50_000})
    open_source(plain)
    tracemalloc.start()
    open_source(path)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 100 * 50_000


def test_the_tokenizer_the_template_and_the_end_tokens_come_too(plain, tmp_path):
    folder, messages = open_source(plain), [{"role": "user", "content": "Hi <|im_end|>"}]
    copy_tokenizer(folder, tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).encode(TEXT) == read_tokenizer(plain.parent).encode(TEXT).ids
    assert read_tokenizer(folder).encode(TEXT).ids == read_tokenizer(plain.parent).encode(TEXT).ids
    engines = [bypath.Engine(source, threads=1) for source in (plain, plain.parent)]
    assert engines[0].chat_prompt(messages) == engines[1].chat_prompt(messages)
    assert stop_ids(folder) == [2, 4]


def test_a_sentencepiece_tokenizer(plain, tmp_path):
    original = read_tokenizer(save_tokenizer("sentencepiece", tmp_path))
    tokens = [original.id_to_token(index) for index in range(original.get_vocab_size())]
    types = [3 if index < 5 else 6 if text.startswith("<0x") else 1 for index, text in enumerate(tokens)]
    metadata = {
        "model": "llama",
        "tokens": tokens,
        "token_type": types,
        "scores": [-1.0 * at for at in range(len(tokens))],
    }
    metadata |= {"merges": None, "pre": None, "add_bos_token": None}
    path = rewritten(plain, tmp_path / "s.gguf", {f"tokenizer.ggml.{key}": value for key, value in metadata.items()})
    ours = read_tokenizer(open_source(path))
    assert ours.encode(TEXT).ids == (ids := original.encode(TEXT).ids)
    assert ours.decode(ids) == original.decode(ids)


def test_a_split_file_opens_by_any_part_and_needs_them_all(plain, tmp_path):
    rewritten(plain, tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    close(bypath.load(second)(IDS).logits, bypath.load(plain)(IDS).logits, 0)
    third.unlink()
    with pytest.raises(UsageError, match=f"no file {third}"):
        bypath.load(first)
    with pytest.raises(UsageError, match="one of 3 parts"):
        bypath.load(first.rename(tmp_path / "m.gguf"))


def test_the_weights_are_read_in_place_and_a_change_meanwhile_is_an_error(plain, tmp_path):
    folder = open_source(path := rewritten(plain, tmp_path / "m.gguf"))
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UsageError, match="changed while it was being read"):
        bypath.Engine(folder)


def test_a_start_needs_no_torch(plain):
    expected = bypath.Engine(plain, threads=1).generate(["A"], 5)[0].token_ids
    script = f"""
        import sys, bypath
        print(bypath.Engine({str(plain)!r}, threads=1).generate(["A"], 5)[0].token_ids)
        assert not {{"torch", "transformers", "ml_dtypes"}} & sys.modules.keys()
    """
    assert json.loads(run_python(script)) == expected


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "mamba2"}, "architecture mamba2"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2"),
        ({"llama.block_count": 1}, "no place for, such as blk.1"),
        ({"llama.feed_forward_length": 128}, "ffn_gate.weight .* has the shape"),
        ({"llama.attention.head_count": [2]}, "head_count"),
        ({"llama.context_length": None}, "lacks llama.context_length"),
        ({"llama.attention.causal": False}, "attention.causal to False"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "attn_factor"),
        ({"llama.expert_group_count": 4}, "expert_group_count"),
        ({"prism.hadamard.version": 1}, "prism.hadamard"),
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer novel"),
        ({"tokenizer.ggml.merges": ["no such"]}, "tokenizer .* is damaged"),
    ],
)
def test_what_cannot_run_is_named(plain, tmp_path, metadata, cause):
    with pytest.raises(UsageError, match=cause):
        open_source(rewritten(plain, tmp_path / "m.gguf", metadata))


@pytest.mark.parametrize("size", [10, 2000, -40])
def test_a_cut_file_is_refused(plain, tmp_path, size):
    (path := tmp_path / "m.gguf").write_bytes(plain.read_bytes()[:size])
    with pytest.raises(UsageError, match="cut short"):
        open_source(path)


@settings(max_examples=40)
@given(data=st.data())
def test_a_damaged_header_is_read_or_refused(plain, tmp_path_factory, data):
    content, reader = bytearray(plain.read_bytes()), gguf.GGUFReader(plain)
    field = data.draw(st.sampled_from([*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]))
    content[field.offset + data.draw(st.integers(0, 60))] = data.draw(st.sampled_from([0, 1, 9, 127, 255]))
    (path := tmp_path_factory.mktemp("damaged") / "m.gguf").write_bytes(content)
    with contextlib.suppress(UsageError):
        assert "model.norm.weight" in open_source(path).places
