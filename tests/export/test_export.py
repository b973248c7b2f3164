"""An export against `model(plan=...)`. Those that run llama.cpp need the `bench` extra, and skip without it."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import (
    FIXTURES,
    GOLDEN,
    ROUTINGS,
    TRACKED,
    VARIANTS,
    close,
    edit_json,
    new_model,
    prose,
    random_ids,
    run_python,
    saved_model,
    tiny_run,
)
from tokenizer_kinds import CHATML, save_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import bypath
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.errors import UsageError
from bypath.export.fold import check_foldable

PROMPT, TEXT = "A heron mends the river", prose(4, seed=5) + "  It's 2026,\tisn't it?\n\n"
LLAMA = {"hidden_size": 48, "qk_norm": False}
POOLS = ROUTINGS["converted"] | {"depth_layers": [], "bypass_rank": 0}
ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 50}
KINDS = {
    "qwen3": ("experts", {"embedding_scale": 3.0, "tie_word_embeddings": True, "expert_output_scale": 2.0}),
    "llama with biases": ("experts", LLAMA | {"qkv_bias": True, "head_dim": 8, "intermediate_size": 20}),
    "llama": ("dense", LLAMA | POOLS | {"qkv_bias": True, "head_dim": 8}),
    "llama 3": (
        "dense",
        LLAMA | {"head_dim": 8, "rope_parameters": ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
}


@pytest.fixture(scope="module")
def experts(text_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    tiny_run(text_file, folder, routing="experts", steps=30).train()
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}!")
    return folder


def planned_logits(folder, prompt, ids):
    model = bypath.load(folder)
    plan = model.make_plan(torch.tensor([prompt]))
    return model(ids, plan=plan and plan._replace(prefix=torch.tensor([0]))).logits.detach()


def llama_logits(path, ids):
    llama = pytest.importorskip("llama_cpp").Llama(str(path), logits_all=True, n_threads=1, verbose=False)
    llama.eval(ids[0].tolist())
    return llama, torch.from_numpy(np.array(llama.scores[: ids.shape[1]]))


def divergence(logits, expected):
    return torch.nn.functional.kl_div(logits.log_softmax(-1), expected.softmax(-1), reduction="batchmean")


def test_a_folder_loads_without_bypath(command, experts, tmp_path):
    command("export", experts, "--format=hf", f"--prompt={PROMPT}", f"--out={tmp_path / 'out'}")
    run_python(f"""
        import sys
        sys.modules["bypath"] = None
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer
        folder = {str(tmp_path / "out")!r}
        ids = AutoTokenizer.from_pretrained(folder)({TEXT!r}, return_tensors="pt").input_ids
        torch.save((ids, AutoModelForCausalLM.from_pretrained(folder)(ids).logits), folder + "/logits.pt")
    """)
    ids, logits = torch.load(tmp_path / "out" / "logits.pt")
    tokenizer = AutoTokenizer.from_pretrained(experts)
    assert ids[0].tolist() == tokenizer.encode(TEXT)
    close(logits, planned_logits(experts, tokenizer.encode(PROMPT), ids), 1e-4)


@pytest.mark.parametrize("form", ["hf", "gguf"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_stock_kind_gives_the_planned_logits(command, tmp_path, kind, form):
    new_model(KINDS[kind][0], **KINDS[kind][1]).save_pretrained(tmp_path / "in")
    assert kind.split()[0] in command("export", tmp_path / "in", f"--format={form}", f"--out={tmp_path / 'out'}").out
    ids = random_ids(1, 60)
    expected = planned_logits(tmp_path / "in", [0], ids)
    if form == "hf":
        stock, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
        assert not any(loading.values())
        close(stock(ids).logits, expected, 1e-4)
    else:
        assert divergence(llama_logits(tmp_path / "out", ids)[1], expected[0]) < 1e-3


def test_a_gguf_holds_our_tokenizer_and_runs_in_llama_cpp(command, experts, tmp_path):
    command("export", experts, "--format=gguf", f"--prompt={PROMPT}", "--chat", f"--out={tmp_path / 'm.gguf'}")
    tokenizer, fields = AutoTokenizer.from_pretrained(experts), gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert fields["tokenizer.ggml.tokens"].contents() == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    assert fields["tokenizer.chat_template"].contents() == tokenizer.chat_template
    ids = torch.tensor([tokenizer.encode(TEXT)])
    llama, logits = llama_logits(tmp_path / "m.gguf", ids)
    assert llama.tokenize(TEXT.encode()) == ids[0].tolist()
    assert divergence(logits, planned_logits(experts, tokenizer.encode(PROMPT + "!"), ids)[0]) < 0.01


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"depth_layers": [1]}, "Depth routing"),
        ({"dropped_layers": [1], "bypass_rank": 2}, "--rank 0"),
        (POOLS, "Qwen3"),
    ],
)
def test_what_cannot_be_folded_is_refused(command, tmp_path, changes, cause):
    new_model("dense", **changes).save_pretrained(tmp_path)
    assert cause in command("export", tmp_path, "--format=hf", f"--out={tmp_path / 'out'}", status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("form", ["hf", "gguf"])
def test_nothing_is_overwritten(command, tmp_path, form):
    (tmp_path / "mine").write_text("mine")
    command("export", saved_model("experts"), f"--format={form}", f"--out={tmp_path / 'mine'}", status=2)
    assert (tmp_path / "mine").read_text() == "mine"


def test_a_missing_extra_names_the_install_command(command, tmp_path, monkeypatch):
    monkeypatch.setattr("bypath.errors.find_spec", lambda name: None)
    printed = command("export", saved_model("experts"), "--format=gguf", f"--out={tmp_path / 'm'}", status=2)
    assert "pip install '.[train]'" in printed.err


def test_a_large_balancing_bias_survives_a_save_the_engine_and_an_export(command, tmp_path):
    model, ids = new_model("experts", balance_bias_rate=0.01), random_ids(1, 20)
    shunned = model.make_plan(torch.tensor([[0]])).logits[0].argsort()[:2]
    model.model.planner.balance_bias[shunned] = 100
    model.save_pretrained(tmp_path / "in")
    assert set(bypath.Engine(tmp_path / "in").generate([[0]], 1)[0].stats["experts"]) == set(shunned.tolist())
    command("export", tmp_path / "in", "--format=hf", f"--out={tmp_path / 'out'}")
    close(bypath.load(tmp_path / "out")(ids).logits, model(ids, plan=model.make_plan(torch.tensor([[0]]))).logits, 1e-4)


def test_older_runtimes_find_the_rope_settings(command, tmp_path):
    new_model("dense", **KINDS["llama 3"][1]).save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "LICENSE").write_text("The terms.")
    command("export", tmp_path / "in", "--format=hf", f"--out={tmp_path / 'out'}")
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    assert {"rope_theta": written["rope_theta"]} | written["rope_scaling"] == KINDS["llama 3"][1]["rope_parameters"]
    assert (tmp_path / "out" / "LICENSE").read_text() == "The terms."


@pytest.mark.parametrize("form", ["hf", "gguf", "standalone"])
def test_a_weight_too_large_for_f16_is_refused(command, tmp_path, form):
    model = new_model("dense")
    model.model.layers[0].mlp.down_proj.weight.data[0, 0] = 1e5
    model.save_pretrained(tmp_path)
    arguments = ["export", tmp_path, f"--format={form}", f"--out={tmp_path / 'out'}"]
    assert "--precision f32" in command(*arguments, "--precision=f16", status=2).err
    command(*arguments, "--precision=f32")


def test_a_gguf_takes_its_special_ids_from_the_tokenizer(command, tmp_path):
    new_model("dense", vocab_size=320, eos_token_id=2).save_pretrained(tmp_path)
    named = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "unk_token": "<unk>"}
    save_tokenizer("byte level", tmp_path, chat_template=CHATML, **named)
    command("export", tmp_path, "--format=gguf", f"--out={tmp_path / 'm.gguf'}")
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    ids = [fields[f"tokenizer.ggml.{name}_token_id"].contents() for name in ("bos", "eos", "eot", "unknown")]
    assert (ids, fields["tokenizer.ggml.add_bos_token"].contents()) == ([3, 4, 2, 0], False)


MOE = {"num_token_experts": 6, "experts_per_token": 3, "token_expert_intermediate_size": 32, "hidden_size": 48}
MOE |= {"head_dim": 8, "qk_norm": False}
MOES = {
    "mixtral": {},
    "granitemoe": {"embedding_scale": 3.0, "tie_word_embeddings": True},
    "qwen3_moe": {"qk_norm": True, "head_dim": 12, "tie_word_embeddings": True, "balance_bias_rate": 0.1},
    "qwen3_moe with a shared expert": {"qk_norm": True, "shared_expert_intermediate_size": 32},
    "qwen2_moe": {"qkv_bias": True, "normalise_top_k": False}
    | {"shared_expert_intermediate_size": 32, "shared_expert_gate": True},
    "olmoe": {"qk_norm": True, "qk_norm_across_heads": True, "normalise_top_k": False},
}


@pytest.mark.parametrize("form", ["hf", "gguf"])
@pytest.mark.parametrize("kind", MOES)
def test_a_token_routed_model_becomes_a_stock_one(command, tmp_path, kind, form):
    heads = {"num_key_value_heads": 6} if (kind, form) == ("olmoe", "gguf") else {}  # llama.cpp's cannot group them
    model, ids, out = new_model("dense", **MOE | MOES[kind] | heads), random_ids(1, 40), tmp_path / "out"
    model.save_pretrained(tmp_path / "in")
    if form == "hf":
        source = save_tokenizer("byte level", tmp_path / "in")
        assert kind.split()[0] in command("export", source, "--format=hf", f"--out={out}").out
        stock, loading = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
        assert not any(loading.values())
        close(stock(ids).logits, model(ids).logits, 1e-4)
        assert AutoTokenizer.from_pretrained(out).encode(TEXT) == read_tokenizer(source).encode(TEXT).ids
    else:
        command("export", tmp_path / "in", "--format=gguf", "--precision=f32", f"--out={out}")
        stored = {each.name: each.data for each in gguf.GGUFReader(out).tensors}
        assert all(name.startswith(("blk.", "token_embd", "output")) for name in stored)
        close(torch.tensor(stored["blk.1.ffn_up_exps.weight"][:, :32]), model.model.layers[1].moe.up_proj, 0)
        assert divergence(llama_logits(out, ids)[1], model(ids).logits[0]) < 1e-3


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_reference_checkpoint_comes_back_as_it_was(command, tmp_path, variant):
    bypath.load(GOLDEN / variant).save_pretrained(tmp_path / "in")
    command("export", tmp_path / "in", f"--format={variant[:-2]}", f"--out={tmp_path / 'out'}")
    close(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "out", GOLDEN / variant)), 0)
    written, original = (
        json.loads((each / "config.json").read_text()) for each in (tmp_path / "out", GOLDEN / variant)
    )
    assert written == original | {"dtype": "float32"}


@pytest.mark.parametrize(
    ("form", "routing", "changes", "setting"),
    [
        ("qmod", "depth", {"depth_gate": "sigmoid"}, "depth_gate is 'sigmoid'"),
        ("qmod", "depth", {"depth_tracking": True}, "depth_tracking"),
        ("qmod", "depth", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_parameters"),
        ("qmod", "both", {}, "num_experts"),
        ("qmod", "converted", {}, "shared_neurons"),
        ("slmoe", "depth", {}, "num_experts"),
        ("slmoe", "experts", {"plan_reads": "last"}, "embedding_scale.*plan_reads"),
        ("slmoe", "experts", {"embedding_scale": 40**0.5, "balance_bias_rate": 0.1}, "balance_bias_rate"),
        ("hf", "moe", {}, "qk_norm|shared_expert"),
        ("gguf", "dense", MOE | {"token_expert_layers": [1]}, "token_expert_layers"),
        ("gguf", "dense", MOE | MOES["olmoe"], "num_key_value_heads"),
        ("gguf", "dense", MOE | MOES["qwen2_moe"] | {"head_dim": 12}, "head_dim"),
    ],
)
def test_the_setting_that_a_format_cannot_hold_is_named(command, tmp_path, form, routing, changes, setting):
    model = new_model(routing, **changes)
    for buffer in model.buffers():
        buffer.add_(0.1 * any(name in setting for name in TRACKED))
    model.save_pretrained(tmp_path)
    assert re.search(setting, command("export", tmp_path, f"--format={form}", f"--out={tmp_path / 'o'}", status=2).err)
    assert not (tmp_path / "o").exists()


def test_a_standalone_folder_generates_our_tokens_without_bypath(command, tmp_path):
    prompt, expected = random_ids(1, 9)[0].tolist(), []
    for routing in (routings := ["both", "converted", "moe"]):
        command("export", saved_model(routing), "--format=standalone", f"--out={tmp_path / routing}")
        expected.append(bypath.Engine(tmp_path / routing, "f32", 1).generate([prompt], 12)[0].token_ids)
    script = f"""
        import sys
        sys.modules |= dict.fromkeys(["bypath", "numba", "platformdirs", "accelerate", "datasets"])
        import torch
        from transformers import AutoModelForCausalLM
        for routing in {routings}:
            model = AutoModelForCausalLM.from_pretrained({str(tmp_path)!r} + "/" + routing, trust_remote_code=True)
            print(model.generate(torch.tensor([{prompt}]), max_new_tokens=12)[0, 9:].tolist())
    """
    assert run_python(script).splitlines() == [*map(str, expected)]


def test_a_kind_of_ffn_that_folding_does_not_know_is_refused():
    with pytest.raises(UsageError, match="kind token_moe"):
        check_foldable(new_model("moe").config)


def test_a_reference_model_keeps_its_own_code(command, tmp_path):
    source, auto_map = shutil.copytree(GOLDEN / "qmod_a", tmp_path / "source"), {"AutoModel": "modeling.Model"}
    code = {"modeling.py": "from .settings import Config\nraise SystemExit\n", "settings.py": "Config = 1\n"}
    for name, text in (code | {"private.py": ""}).items():
        (source / name).write_text(text)
    edit_json(source / "config.json", auto_map=auto_map)
    command("export", source, "--format=qmod", f"--out={tmp_path / 'out'}")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["auto_map"] == auto_map
    assert {path.name: path.read_text() for path in (tmp_path / "out").glob("*.py")} == code


def test_an_export_of_a_quantised_model_says_that_it_holds_floats(command, tmp_path):
    printed = command("export", FIXTURES / "format_6" / "run", "--format=standalone", f"--out={tmp_path}")
    assert "is quantised" in printed.err and "in f32" in printed.out
