"""The newer families' GGUF files. llama.cpp's converter wrote the fixtures, from tiny random models of our own.

expected.json has the logprobs that transformers gave for those. benchmarks/llama_parity.py runs llama.cpp itself.
"""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import dequantised, rewritten
from support import FIXTURES, close
from tokenizers import Regex, pre_tokenizers
from transformers import AutoModelForCausalLM

import bypath
from bypath.checkpoint.gguf.vocabulary import PRE_TOKENIZERS
from bypath.errors import UsageError
from bypath.files import read_json

FOLDER = FIXTURES / "families"
EXPECTED = read_json(FOLDER / "expected.json")
IDS = EXPECTED["ids"]


def scores(path, *arguments, **options):
    return torch.tensor(bypath.Engine(path, *arguments, **options).score(IDS[:1], IDS[1:]))


@pytest.mark.parametrize("name", EXPECTED["logprobs"])
def test_a_file_scores_as_its_model_did_and_exports_as_that_again(name, tmp_path, command):
    path, expected = FOLDER / f"{name}.gguf", torch.tensor(EXPECTED["logprobs"][name])
    close(scores(path, "f32"), expected, 3e-4)
    command("export", path, "--format=hf", f"--out={tmp_path / 'hf'}")
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(torch.tensor([IDS[:-1]])).logits[0]
    close(logits.log_softmax(1)[range(len(logits)), IDS[1:]], expected, 3e-4)


@pytest.mark.parametrize("name", EXPECTED["logprobs"])
def test_a_quantised_file_runs_in_place(name, tmp_path):
    def encode(name, data):
        return (gguf.quantize(np.float32(data), Type.Q8_0), Type.Q8_0) if data.dtype == np.float16 else (data, None)

    path = rewritten(FOLDER / f"{name}.gguf", tmp_path / "q.gguf", encode=encode)
    layout = bypath.Engine(path)._runtime.backend.runner.model.layout
    found, exact = scores(path), scores(dequantised(path, tmp_path / "f.gguf"), "f32")
    assert layout.in_place
    assert (found - exact).abs().median() < 0.05
    assert torch.equal(scores(path, expert_bytes=layout.expert_bytes or None), found)


def test_blocks_that_only_draft_tokens_are_skipped(tmp_path):
    metadata = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    path = rewritten(FOLDER / "qwen3_5.gguf", tmp_path / "m.gguf", metadata, more=["blk.2.nextn.enorm.weight"])
    assert torch.equal(scores(path), scores(FOLDER / "qwen3_5.gguf"))


def test_suppressed_tokens_are_never_written(tmp_path):
    (free,) = bypath.Engine(FOLDER / "gemma3.gguf").generate([IDS], 5)
    metadata = {"tokenizer.ggml.suppress_tokens": free.token_ids}
    (done,) = bypath.Engine(rewritten(FOLDER / "gemma3.gguf", tmp_path / "m.gguf", metadata)).generate([IDS], 5)
    assert not {*done.token_ids} & {*free.token_ids}


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "gemma3.attn_logit_softcapping", 50.0),
        ("gemma3", "gemma3.rope.dimension_count", 8),
        ("gemma4_e", "gemma4.rope.dimension_count_swa", 8),
        ("gemma4_e", "gemma4.rope.dimension_count", 8),
        ("gemma4_e", "gemma4.attention.head_count_kv", [1]),
        ("qwen3_5", "qwen35.attention.scale", 0.5),
        ("qwen3_5_moe", "qwen35moe.expert_gating_func", 2),
        ("gpt_oss", "gpt-oss.rope.scaling.yarn_log_multiplier", 0.1),
        ("lfm2_moe", "lfm2moe.expert_gating_func", 1),
        ("lfm2_moe", "lfm2moe.attention.sliding_window", 9),
    ],
)
def test_a_setting_that_we_do_not_compute_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(UsageError, match=f"{key.rpartition('.')[2]}|partial_rotary_factor"):
        bypath.Engine(rewritten(FOLDER / f"{name}.gguf", tmp_path / "m.gguf", {key: value}))


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("qwen35", ["नमस्ते", " iPhone", "'s", " ", "1", "2", "3", "4", "/\n", "/"]),
        ("gpt-4o", ["नमस्ते", " i", "Phone's", " ", "123", "4", "/\n/"]),
    ],
)
def test_the_newer_pre_tokenizers_keep_marks_with_their_letters(name, pieces):
    (pattern, _), *_ = (steps for steps, names in PRE_TOKENIZERS.items() if name in names)
    found = pre_tokenizers.Split(Regex(pattern), "isolated").pre_tokenize_str("".join(pieces))
    assert [piece for piece, _ in found] == pieces
