"""`train --lora`, alone and with `--routing experts`, on a tiny stock model. It runs the commands of docs/tuning.md."""

import csv
import json
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import urllib.request

import pytest
import torch
from adapter_files import engine_scores, model_scores
from safetensors.torch import load_file
from starlette.testclient import TestClient
from support import ROOT, close, edit_json, new_model, prose
from transformers import AutoModelForCausalLM

import bypath
from bypath.checkpoint.tokenizer import copy_tokenizer
from bypath.engine.conversation import Conversation
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import SamplingParams
from bypath.export.run import export
from bypath.files import read_json
from bypath.serve.app import build_app
from bypath.train.loop import Run
from bypath.train.routed_adapters import train_experts
from bypath.train.run_folder import RunFolder
from bypath.train.settings import Settings

TEAMS = {
    "billing": (["Why was I charged twice?", "Refund my money.", "My card was charged."], "The miller counts."),
    "shipping": (["Where is my parcel?", "The parcel is late.", "Track the parcel."], "A heron carries."),
    "returns": (["It is broken, take it back.", "Send it back?"], "The old ferry mends."),
}
QUICK = {"device": "cpu", "precision": "float32", "validations": 1, "lora": 4, "learning_rate": 0.02}


def write_tickets(path, teams, spell=str, count=24, **dialect):
    draw = random.Random(0).choice
    rows = [(draw(TEAMS[team][0]), TEAMS[team][1], spell(team)) for team in teams for _ in range(count)]
    with path.open("w", newline="", encoding="utf-8-sig" if dialect else "utf-8") as file:
        csv.writer(file, **dialect).writerows([("prompt", "completion", spell("team")), *rows])
    return path


def ask(text):
    return [{"role": "user", "content": text}]


def weights_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("experts/*/*.safetensors")}


@pytest.fixture(scope="module")
def base(trained_dense, tmp_path_factory):
    """A stock model with no chat template."""
    export(str(trained_dense), "hf", folder := tmp_path_factory.mktemp("stock") / "base", None, False, None)
    return folder


@pytest.fixture(scope="module")
def tickets(tmp_path_factory):
    return write_tickets(tmp_path_factory.mktemp("data") / "tickets.csv", ["billing", "shipping"])


def settings(base, data, **changes):
    return Settings.from_flat(QUICK | {"start_from": str(base), "data": [str(data)]} | changes)


def routed(base, data, out, resume=False, **changes):
    return train_experts(
        settings(base, data, **{"routing": "experts", "expert_column": "team"} | changes), out, resume, False
    )


@pytest.fixture(scope="module")
def teams(base, tickets, tmp_path_factory):
    figures = routed(base, tickets, folder := tmp_path_factory.mktemp("runs") / "teams", steps=80)
    assert figures["planned_right"] == figures["held_out_prompts"] > 0
    assert sum(each["steps"] for each in figures["experts"].values()) in (80, 81)
    return folder


def test_the_commands_of_the_docs(base, tickets, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tickets, "tickets.csv")
    write_tickets(tmp_path / "returns.csv", ["returns"])
    text = (ROOT / "docs" / "tuning.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(base))
    assert tickets.read_text().splitlines()[0] in text
    lines = "".join(re.findall(r"(?s)```sh\n(.*?)```", text)).replace("\\\n", "").splitlines()
    printed, server = [], None
    for program, *words in map(shlex.split, lines):
        if words[0] == "serve":
            server = subprocess.Popen([sys.executable, "-m", "bypath", *words, "--port=0"], stdout=subprocess.PIPE)
        elif program == "curl":
            with server:
                address = words[0].replace("http://127.0.0.1:8000/v1", server.stdout.readline().split()[-1].decode())
                try:
                    request = urllib.request.Request(address, words[-1].encode(), dict([words[2].split(": ")]))
                    printed.append(f"Served by {json.load(urllib.request.urlopen(request, timeout=60))['model']}")
                finally:
                    server.kill()
        elif program == "echo":
            monkeypatch.setattr("bypath.cli.chat.read_input", lambda is_message, text=words[0]: text)
            printed.append(command(*words[3:]).err)
        elif program == "rm":
            subprocess.run([program, *words], check=True)
        else:
            printed.append(command(*words).out)
    for expected in (
        r"bits per byte: -\d",
        "Adapters: billing 50%, shipping 50%",
        "the adapter shipping",
        "Served by billing",
    ):
        assert re.search(expected, "".join(printed))
    before, after = weights_of(tmp_path / "runs/teams"), weights_of(tmp_path / "runs/more-teams")
    assert {name.split("/")[1] for name in after} == {"billing", "returns"}
    assert all(after[name] == before[name] for name in after if "billing" in name)
    assert bypath.Engine("runs/more-teams").chat(ask("Take it back"), max_new_tokens=1).stats["adapter"] == "returns"
    for merged, own in (("returns-model", "runs/more-teams/experts/returns"), ("runs/assistant", "runs/assistant")):
        model = AutoModelForCausalLM.from_pretrained(merged)
        assert type(model).__name__ == "Qwen3ForCausalLM"
        close(model_scores(model), engine_scores(own), 1e-3)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_each_expert_gives_its_own_answers_and_a_name_overrides_the_plan(teams, backend):
    engine = bypath.Engine(teams, backend=backend)
    for name, (questions, answer) in list(TEAMS.items())[:2]:
        done = engine.chat(ask(questions[0].upper()), max_new_tokens=1)
        assert done.stats["adapter"] == name
        assert engine.chat(ask(questions[0]), max_new_tokens=30).text.strip() == answer
        assert engine.chat(ask("Where is my parcel?"), max_new_tokens=30, expert=name).text.strip() == answer
        assert engine.generate([questions[1]], 1)[0].stats["adapter"] == name


def test_a_conversation_keeps_its_expert_and_its_prefix(teams):
    engine, messages = bypath.Engine(teams), [{"role": "system", "content": "parcel parcel"}, *ask("Refund my money.")]
    first = engine.chat(messages, max_new_tokens=20)
    messages += [{"role": "assistant", "content": first.text.strip()}, *ask("Where is my parcel? The parcel is late.")]
    second = engine.chat(messages, max_new_tokens=1).stats
    assert second["adapter"] == "billing" and second["cached_tokens"] >= first.stats["prompt_tokens"]

    chat = Conversation(Runtime(teams, context=70), SamplingParams(20))
    for question in ("Refund my money.", *["Where is my parcel?"] * 3):
        list(chat.answer(question, request := chat.request(question)))
        assert request.expert.name == "billing"
    assert len(chat.turns) < 4


def test_the_server_lists_them_and_each_api_says_which_ran(base, teams):
    runtime = Runtime(base, adapters={"Desk": teams, "one": teams / "experts" / "shipping"})
    with TestClient(build_app(runtime, "base", None, 8), base_url="http://127.0.0.1") as client:
        listed = [each["id"] for each in client.get("/v1/models").json()["data"]]
        assert listed == ["base", "Desk", "Desk/billing", "Desk/shipping", "one"]
        assert client.get("/v1/models/desk/billing").json()["id"] == "Desk/billing"
        question = {"messages": ask("Refund my money."), "max_tokens": 2}
        bodies = {"chat/completions": question, "messages": question, "completions": {"prompt": "Refund my money."}}
        for route, body in (bodies | {"responses": {"input": "Refund my money.", "max_output_tokens": 16}}).items():
            ran = [client.post(f"/v1/{route}", json=body | {"model": name}).json()["model"] for name in listed]
            assert ran == ["base", "Desk/billing", *listed[2:]]
            assert client.post(f"/v1/{route}", json=body | {"model": "biling"}).status_code == 404
        both = client.post(
            "/v1/completions", json={"model": "desk", "prompt": ["Refund my money.", "The parcel"]}
        ).json()
        assert [choice["expert"] for choice in both["choices"]] == listed[2:4]
        echo = {"prompt": "Refund my money.", "echo": True, "logprobs": 0, "max_tokens": 0}
        assert client.post("/v1/completions", json=echo | {"model": "desk"}).status_code == 400
        scores = (client.post("/v1/completions", json=echo | {"model": name}).json() for name in ("base", "one"))
        assert len({str(each["choices"][0]["logprobs"]) for each in scores}) == 2
    with pytest.raises(bypath.errors.UsageError, match="both called"):
        build_app(runtime, "ONE", None, 8)


def test_eval_scores_the_answers_that_training_held_out(base, teams, tickets, command, tmp_path):
    figures = json.loads(command("eval", teams, f"--data={tickets}", "--held-out", "--json").out)
    ends = [
        json.loads(path.read_text().splitlines()[-1])["causal_loss"]
        for path in sorted(teams.glob("experts/*/training/metrics.jsonl"))
    ]
    assert figures["scored"] == "answers" and min(ends) - 1e-3 <= figures["loss"] <= max(ends) + 1e-3
    every = json.loads(
        command("eval", teams, f"--data={tickets}", "--held-out", "--all-tokens", "--prompt-tokens=2", "--json").out
    )
    assert every["tokens"] > figures["tokens"] and every["loss"] > figures["loss"]
    own = ["--data", tickets, "--held-out", "--json"]
    for flags in ([teams, "--expert=Billing"], [base, f"--adapter=desk={teams}", "--expert=Desk/billing"]):
        assert json.loads(command("eval", *flags, *own).out)["loss"] == pytest.approx(ends[0], abs=1e-3)
    other = write_tickets(tmp_path / "other.csv", ["billing"])
    assert "not the data" in command("eval", teams, f"--data={other}", "--held-out", status=2).err
    assert (
        "with --expert" in command("eval", teams / "experts/billing", f"--data={tickets}", "--held-out", status=2).err
    )


def test_inspect_says_which_adapter_ran(teams, command, tmp_path):
    prompts = ["--prompt=Refund my money.", "--prompt=<b>parcel"]
    assert (
        "The adapter billing ran" in command("inspect", teams, *prompts, "--chat", f"--out={tmp_path / 'a.html'}").out
    )
    assert "&lt;b&gt;parcel</span></th><td>shipping" in (tmp_path / "a.html").read_text()


def test_a_table_as_people_save_it_gives_the_same_experts(base, tickets, tmp_path):
    odd = write_tickets(tmp_path / "odd.csv", ["billing", "shipping"], lambda name: f" {name.title()} ", delimiter=";")
    for data in (tickets, odd):
        routed(base, data, tmp_path / data.stem, steps=2)
    assert weights_of(tmp_path / "odd") == weights_of(tmp_path / "tickets") != {}


def test_a_value_is_never_a_path(base, tmp_path):
    names = {"billing": "../../x", "shipping": "..", "team": "team"}
    routed(
        base,
        write_tickets(tmp_path / "a.csv", ["billing", "shipping"], names.get),
        out := tmp_path / "deep" / "out",
        steps=2,
    )
    assert sorted(Runtime(out).adapters.names) == ["..", "../../x"]
    assert [*out.parent.iterdir()] == [out] and len([*(out / "experts").iterdir()]) == 2


def test_with_no_column_the_experts_are_clusters(base, tickets, tmp_path):
    figures = routed(base, tickets, tmp_path / "chats", expert_column=None, num_experts=2, steps=2)
    assert [*figures["experts"]] == ["cluster-0", "cluster-1"] and figures["planned_right"] == figures[
        "held_out_prompts"
    ]
    (text := tmp_path / "a.txt").write_text(
        prose(300) + prose(300).translate(str.maketrans("aeiou", "01234")), encoding="utf-8"
    )
    routed(base, text, tmp_path / "text", expert_column=None, num_experts=2, steps=2, row_length=32, batch_rows=2)
    plans = bypath.Engine(tmp_path / "text").generate([prose(1), "Th1 m2ll1r w0tch1s th1 r2v1r"], 1)
    assert len({each.stats["adapter"] for each in plans}) == 2


def test_a_run_of_experts_that_was_stopped_resumes_to_the_same_bits(base, tickets, tmp_path, monkeypatch, command):
    routed(base, tickets, tmp_path / "whole", steps=8, save_every=2)
    steps, step = [], Run._step

    def stopping(run, *given):
        steps.append(None)
        if len(steps) == 8:
            raise KeyboardInterrupt
        return step(run, *given)

    monkeypatch.setattr(Run, "_step", stopping)
    with pytest.raises(KeyboardInterrupt):
        routed(base, tickets, tmp_path / "stopped", steps=8, save_every=2)
    assert "has not finished" in command("generate", tmp_path / "stopped", "--prompt=a", "--max-new-tokens=1").err
    flags = ["train", f"--from={base}", f"--data={tickets}", f"--out={tmp_path / 'stopped'}"]
    clusters = ["--lora=4", "--routing=experts", "--set=num_experts=2", "--resume", "--accept-data"]
    assert "no longer has the expert billing" in command(*flags, *clusters, status=2).err
    assert "holds experts" in command(*flags, "--resume", status=2).err
    assert "Add --resume" in command(*flags, "--lora=4", "--routing=experts", status=2).err
    figures = routed(base, tickets, tmp_path / "stopped", resume=True, steps=8, save_every=2)
    assert 0 < figures["experts"]["shipping"]["resumed_from_step"] < figures["experts"]["shipping"]["steps"]
    assert weights_of(tmp_path / "stopped") == weights_of(tmp_path / "whole")


def test_a_signal_during_one_experts_last_save_stops_before_the_next(base, tickets, tmp_path, monkeypatch):
    save = RunFolder.save
    monkeypatch.setattr(RunFolder, "save", lambda *given: (signal.raise_signal(signal.SIGTERM), save(*given)))
    with pytest.raises(KeyboardInterrupt):
        routed(base, tickets, tmp_path, steps=2)
    assert [each.name for each in (tmp_path / "experts").iterdir()] == ["billing"]


def test_one_adapter_keeps_no_base_goes_on_from_itself_and_refuses_a_changed_base(base, tickets, tmp_path):
    own = shutil.copytree(base, tmp_path / "base")
    first = Run(settings(own, tickets, steps=6), tmp_path / "a").train()
    assert all("lora_" in name for name in load_file(tmp_path / "a" / "training" / "state.safetensors"))
    Run(settings(tmp_path / "a", tickets, steps=1, lora=6), tmp_path / "b").train()
    start = json.loads((tmp_path / "b" / "training" / "metrics.jsonl").read_text().splitlines()[0])
    assert (start["step"], start["causal_loss"]) == (0, pytest.approx(first["causal_loss"], abs=1e-5))
    assert read_json(tmp_path / "b" / "adapter_config.json")["base_model_name_or_path"] == str(own)
    edit_json(own / "config.json", rms_norm_eps=0.1)
    with pytest.raises(bypath.errors.UsageError, match="has changed since"):
        Run(settings(own, tickets, steps=9), tmp_path / "a", resume=True)


@pytest.mark.parametrize("name", ["delta", "windows", "whole", "both"])
@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"checkpointing": True}])
def test_every_update_learns_and_nothing_else_moves(name, options, trained_dense, text_file, tmp_path):
    new_model(name, vocab_size=320).save_pretrained(tmp_path / "base")
    copy_tokenizer(trained_dense, tmp_path / "base")
    run = Run(
        settings(tmp_path / "base", text_file, steps=2, row_length=32, batch_rows=2, validation_rows=2, **options),
        tmp_path / "a",
    )
    before = {key: value.clone() for key, value in run.stepper.model.state_dict().items()}
    run.train()
    changed = {key for key, value in run.stepper.model.state_dict().items() if not torch.equal(value, before[key])}
    assert changed == {key for key in before if ".lora_" in key}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--expert-column=team"], "goes with --lora"),
        (["--lora=0"], "at least 1"),
        (["--lora=4", "--routing=depth"], "dense, experts"),
        (
            ["--lora=4", "--routing=experts", "--expert-column=teem"],
            "no column teem. Pick from prompt, completion, team",
        ),
        (["--lora=4", "--routing=experts", "--set=num_experts=40"], "cannot make 40 clusters"),
        (["--lora=4", "--threads=0"], "--threads"),
        (["--lora=4", "--set=rms_norm_eps=0.5"], "another rms_norm_eps"),
        (["--lora=4", "--routing=experts", "--expert-column=team", "--set=row_length=9"], "For the expert billing"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(base, tickets, tmp_path, command, flags, message):
    assert (
        message
        in command("train", f"--from={base}", f"--data={tickets}", f"--out={tmp_path / 'a'}", *flags, status=2).err
    )
    assert not (tmp_path / "a").exists()


def test_mistakes_with_a_folder_of_experts(teams, tickets, tmp_path, command):
    flags = [f"--from={teams}", f"--out={tmp_path / 'a'}", "--lora=4", "--routing=experts", "--expert-column=team"]
    assert "for each value already" in command("train", f"--data={tickets}", *flags, status=2).err
    lone = write_tickets(tmp_path / "lone.csv", ["returns"], count=1)
    assert "only one example" in command("train", f"--data={lone}", *flags, status=2).err
    assert "experts/billing" in command("export", teams, "--format=hf", f"--out={tmp_path / 'a'}", status=2).err
