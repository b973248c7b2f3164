"""The commands as a user meets them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from scripted import text_model
from support import prose, run_python, saved_model, tiny_flags

import bypath


def test_train_score_generate_and_bench(command, text_file, tmp_path):
    out = tmp_path / "model"
    assert "after 12 steps" in command("train", *tiny_flags(text_file), "--steps=12", "--out", out).out
    scored = json.loads(command("eval", out, "--data", text_file, "--held-out", "--json").out)
    assert scored["flops_per_token"] < scored["dense_flops_per_token"]
    assert f"{scored['bits_per_byte']:.4f} bits per byte" in command("eval", out, "--data", text_file, "--held-out").out

    (expected,) = bypath.Engine(out).generate(["A heron"], 9, 0.8, 1, top_k=5)
    flags = ["--prompt", "A heron", "--max-new-tokens=9", "--temperature=0.8", "--seed=1", "--top-k=5"]
    assert command("generate", out, *flags).out == f"A heron{expected.text}\n"
    assert json.loads(command("generate", out, *flags, "--json").out)["token_ids"] == expected.token_ids

    timed = json.loads(command("bench", out, "--batch=3", "--prompt-tokens=20", "--new-tokens=5", "--json").out)
    assert 0 < timed["cache_bytes"] < timed["dense_cache_bytes"]


def test_bench_needs_no_tokenizer(command):
    assert "Decode" in command("bench", saved_model("both"), "--repeats=1").out


def test_chat_reads_a_piped_prompt(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ ' mends' if add_generation_prompt }}")
    arguments = [sys.executable, "-m", "bypath", "generate", folder, "--chat", "--max-new-tokens=8"]
    done = subprocess.run(arguments, input="Zoë", capture_output=True, encoding="utf-8", check=True)
    assert done.stdout == bypath.Engine(trained).generate(["Zoë mends"], 8)[0].text + "\n"


def test_text_that_the_terminal_cannot_show_is_escaped(trained):
    arguments = [sys.executable, "-m", "bypath", "generate", trained, "--max-new-tokens=1"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(arguments, input="Zoë".encode(), capture_output=True, env=ascii_only, check=True)
    assert done.stdout.startswith(rb"Zo\xeb")


def test_help_imports_nothing_heavy():
    script = "import sys, bypath.cli; print({'torch', 'numba', 'transformers', 'numpy'} & sys.modules.keys())"
    assert run_python(script) == "set()"


MISTAKES = {
    "train --data missing.txt --out new": "no file or folder missing.txt",
    "train --data empty.txt --out new": "holds no text",
    "train --data short.txt --out new": "one batch needs",
    "train --data short.txt --set depth_capacity=1.5 --out new": "depth_capacity",
    "train --set hiden_size=8 --out new": "hidden_size",
    "train --set steps --out new": "KEY=VALUE",
    "train --config missing.json --out new": "missing.json",
    "train --steps 1 --minutes 1 --out new": "only one of",
    "train --steps 0 --out new": "steps",
    "train --size huge --out new": "size must be",
    "train --routing all --out new": "routing must be",
    "train --device abacus --out new": "not a device",
    "train --from model --size tiny --out new": "--from keeps",
    "train --out model": "already holds",
    "train --out short.txt": "is a file",
    "compare --out model": "not empty",
    "compare --seeds 0 --out new": "--seeds",
    "compare --twin sparse --out new": "--twin",
    "compare --set routing=both --out new": "routing",
    "eval missing": "no folder missing",
    "eval cut --data short.txt": "truncated",
    "eval model --data short.txt --prompt-tokens 600": "--prompt-tokens",
    "eval model --data short.txt --context 9999": "past this model's limit",
    "generate model --prompt=": "empty",
    "generate model --prompt " + "🙂" * 200: "past the context",
    "generate model --prompt a --chat": "no chat template",
    "generate model --prompt a --weights int3": "weights must be",
    "generate model --prompt a --share 2": "share",
    "bench model --batch 0": "--batch",
    "bench model --new-tokens 9999": "needs a context",
}


@pytest.mark.parametrize("line", MISTAKES, ids=lambda line: ascii(line[:50]))
def test_a_mistake_gets_one_message_and_changes_nothing(command, trained, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text(prose(9), encoding="utf-8")
    for name in ("model", "cut"):
        shutil.copytree(trained, tmp_path / name)
    (tmp_path / "cut" / "model.safetensors").write_bytes((trained / "model.safetensors").read_bytes()[:5000])
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    result = command(*line.split(), status=2)
    assert not result.out
    assert MISTAKES[line] in result.err.splitlines()[-1]
    assert result.err.count("Error: ") == 1
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_inspect_shows_every_prompt_of_a_token_routed_model(command, tmp_path):
    model, page = text_model("byte level", routing="moe"), tmp_path / "a.html"
    printed = command("inspect", model, "--prompt=a", "--prompt=Zoë <waits>", f"--out={page}", "--json").out
    first, second = json.loads(printed)["plans"]
    assert [len(each) for each in first["token_experts"]] == [4, 0, 4] and len(second["token_experts"][0]) > 4
    assert "Zoë &lt;waits&gt;" in page.read_text("utf-8")
