"""GGUF's own types on the native backend: at their size, with no loss, and from the user's file."""

import os
import shutil

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import TELLING_TYPES, dequantised, quantised, random_rows, rewritten
from support import random_ids, torch_scores

import bypath
from bypath.backends.cpu.file_table import FileTable
from bypath.backends.cpu.ggml.types import GGML_FORMATS
from bypath.backends.cpu.kernels.compiled import callable_routine
from bypath.backends.cpu.writer import lay_out
from bypath.cache import entries
from bypath.checkpoint.source import open_source, open_tensors
from bypath.errors import UsageError
from bypath.tensors import EMBEDDING

CONTEXT, REST = random_ids(9).tolist(), random_ids(60, seed=1).tolist()
GRANITE = {"embedding_scale": 3.0, "qkv_bias": True, "output_bias": True}


def relative_error(path, tmp_path):
    """Rounding the activations costs about 0.02 here. One wrong scale, offset or sum costs ten times that."""
    expected = torch_scores(bypath.load(dequantised(path, tmp_path / "f32.gguf")), CONTEXT, REST)
    return (torch.tensor(bypath.Engine(path).score(CONTEXT, REST)) - expected).abs().mean() / expected.std()


def results(engine):
    prompts = [random_ids(length, seed=length).tolist() for length in (3, 300, 11)]
    return [(done.token_ids, done.logprobs) for done in engine.generate(prompts, 12, 1.0, 0, logprobs=0)]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Types differ between layers, between one expert's matrices, and between queries, keys and values."""
    return quantised(tmp_path_factory.mktemp("mixed"), TELLING_TYPES, num_hidden_layers=3)


@pytest.mark.parametrize("name", GGML_FORMATS)
def test_a_type_keeps_every_value_and_its_size(name):
    weights, rows, found = GGML_FORMATS[name], random_rows(name, (32, 512)), np.zeros((32, 512), np.float32)
    tiles = lay_out(weights, rows, 512)
    read_row = callable_routine(weights, "read_row")
    for row, target in enumerate(found):
        read_row(tiles[row // 16].ctypes.data, 512, row % 16, target.ctypes.data)
    np.testing.assert_allclose(found, gguf.dequantize(rows, Type[name]), rtol=1e-6, atol=1e-8)
    assert tiles.size / rows.size <= (1.55 if name == "IQ2_XXS" else 1.5 if name[:3] in ("IQ2", "IQ3") else 1)


@pytest.mark.parametrize("name", GGML_FORMATS)
def test_a_type_scores_as_its_own_weights_do(tmp_path, name):
    """Every expert runs, so that no rounding can change which do."""
    assert relative_error(quantised(tmp_path, [name], num_hidden_layers=1, experts_per_token=4), tmp_path) < 0.03


def test_mixed_types_do_too_and_nothing_is_copied(mixed, tmp_path):
    before = set(entries("weights"))
    assert relative_error(mixed, tmp_path) < 0.05
    assert set(entries("weights")) == before


@pytest.mark.parametrize("changes", [{"tie_word_embeddings": True}, {"head_dim": 16, "num_attention_heads": 16}])
def test_a_tied_head_and_padded_heads(tmp_path, changes):
    assert relative_error(quantised(tmp_path, TELLING_TYPES, **changes), tmp_path) < 0.05


def test_granites_scale_on_attention_reaches_queries_that_are_kept_as_bytes(tmp_path):
    path = quantised(tmp_path, TELLING_TYPES, {"granitemoe.attention.scale": 0.25}, **GRANITE)
    assert relative_error(path, tmp_path) < 0.05


@pytest.mark.parametrize(("tensor", "copies"), [("0.ffn_up", 1), ("attn_k", 0), ("token_embd", 0)])
def test_floats_beside_quantised_matrices_need_a_copy_only_among_the_experts(mixed, tmp_path, tensor, copies):
    types = {each.name: each.tensor_type for each in gguf.GGUFReader(mixed).tensors}

    def encode(name, data):
        return (gguf.dequantize(data, types[name]).astype(np.float16) if tensor in name else data), None

    before = set(entries("weights"))
    assert relative_error(rewritten(mixed, tmp_path / "m.gguf", encode=encode), tmp_path) < 0.05
    assert len(set(entries("weights")) - before) == copies


@pytest.mark.parametrize("expert_bytes", [150_000, 400_000, 900_000])
def test_any_budget_gives_the_same_bits_from_slots_of_several_sizes(mixed, expert_bytes):
    engine = bypath.Engine(mixed, expert_bytes=expert_bytes)
    assert results(engine) == results(bypath.Engine(mixed, threads=1))
    runner = engine._runtime.backend.runner
    assert len({bank.size for bank in runner.model.layout.banks}) > 1 and 0 < runner.experts.nbytes <= expert_bytes


def test_reads_from_a_split_file_bypass_the_page_cache_with_the_same_bits(mixed, tmp_path, monkeypatch):
    expected = results(bypath.Engine(mixed))
    rewritten(mixed, tmp_path / "m.gguf", split_max_tensors=7)
    monkeypatch.setattr("bypath.backends.cpu.start.bypasses_page_cache", lambda *given: True)
    assert results(bypath.Engine(min(tmp_path.iterdir()), expert_bytes=400_000)) == expected


def test_the_file_is_never_written_and_a_change_to_it_is_an_error(mixed, tmp_path):
    path = shutil.copy(mixed, tmp_path / "blob")
    os.utime(path, ns=(0, 10**9))
    engine = bypath.Engine(path, expert_bytes=400_000)
    results(engine)
    assert path.read_bytes() == mixed.read_bytes() and path.stat().st_mtime_ns == 10**9
    with path.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(100))
    with pytest.raises((OSError, UsageError), match="changed while"):
        results(engine)


@pytest.mark.parametrize("tensor", ["token_embd", "0.attn_q", "0.attn_k", "1.attn_v", "0.ffn_gate_exps", "1.ffn_down"])
def test_a_damaged_scale_is_an_error_and_never_a_token(tmp_path, tensor):
    def damaged(name, data):
        if tensor in name:
            data[..., slice(None) if "embd" in name else 5, :2] = 0xFF
        return data, None

    engine = bypath.Engine(rewritten(quantised(tmp_path, ["Q4_K"]), tmp_path / "bad.gguf", encode=damaged))
    with pytest.raises(UsageError, match="damaged"):
        engine.generate([CONTEXT], 1)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
def test_the_kernels_read_an_embeddings_rows_as_numpy_does(tmp_path, name):
    """More tokens than a tile has rows, and then fewer, which leaves earlier rows in the tile."""
    source = open_tensors(open_source(quantised(tmp_path, [name], num_hidden_layers=1)))
    native, plain = (FileTable(source, EMBEDDING, compiled) for compiled in ([GGML_FORMATS[name]], []))
    for ids in (REST, CONTEXT[:1]):
        np.testing.assert_allclose(native.rows(ids), plain.rows(ids), rtol=1e-6, atol=1e-8)
