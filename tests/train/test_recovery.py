"""Nothing is lost: kills, Ctrl-C, a full disk, a loss that is not finite, and changed inputs."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from support import prose, tiny_flags, tiny_run

from bypath.errors import UsageError
from bypath.files import temp_name
from bypath.train.loop import Run
from bypath.train.settings import gather_settings


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def before_step(run, number, action):
    step = run.stepper.step

    def hooked(batch, rate):
        if run.clock.step == number:
            action()
        return step(batch, rate)

    run.stepper.step = hooked
    return run


def test_a_killed_run_resumes_to_the_same_bits(text_file, tmp_path):
    flags = [
        *tiny_flags(text_file, planner="learned", plan_jitter=0.1),
        "--steps=60",
        "--save-every=3",
        "--resume",
        "--json",
    ]
    command = [sys.executable, "-m", "bypath", "train", *flags, "--out", tmp_path / "killed"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (tmp_path / "killed" / "config.json").exists():
            time.sleep(0.01)
        time.sleep(0.1)
        process.kill()
    figures = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert 0 < figures["resumed_from_step"] < figures["steps"] == 60
    tiny_run(text_file, tmp_path / "whole", steps=60, planner="learned", plan_jitter=0.1).train()
    assert weights(tmp_path / "killed") == weights(tmp_path / "whole")
    assert not list((tmp_path / "killed").rglob(".draft-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(text_file, tmp_path, number):
    with pytest.raises(KeyboardInterrupt):
        before_step(tiny_run(text_file, tmp_path, steps=9), 4, lambda: signal.raise_signal(number)).train()
    assert tiny_run(text_file, tmp_path, resume=True, steps=9).train()["resumed_from_step"] == 5


@pytest.mark.parametrize("stop", [2, 11])
@pytest.mark.parametrize("recipe", [{"whole_experts": True}, {"whole_experts": False}, {"routing": "moe"}])
def test_a_run_resumes_to_the_same_bits_before_and_after_the_branch(text_file, tmp_path, recipe, stop):
    settings = recipe | {"steps": 16, "dense_share": 0.3, "own_period": 2, "num_experts": 3 * ("routing" not in recipe)}
    run = tiny_run(text_file, tmp_path / "stopped", **settings)
    with pytest.raises(KeyboardInterrupt):
        before_step(run, stop, lambda: signal.raise_signal(signal.SIGTERM)).train()
    tiny_run(text_file, tmp_path / "stopped", resume=True, **settings).train()
    tiny_run(text_file, tmp_path / "whole", **settings).train()
    assert weights(tmp_path / "stopped") == weights(tmp_path / "whole")


def test_a_full_disk_leaves_the_last_checkpoint(text_file, tmp_path, monkeypatch):
    def fill(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    run = tiny_run(text_file, tmp_path, steps=9, save_every=3)
    with pytest.raises(UsageError, match="No space left"):
        before_step(run, 4, lambda: monkeypatch.setattr("bypath.train.run_folder.save_file", fill)).train()
    monkeypatch.undo()
    assert not list(tmp_path.rglob(".draft-*"))
    assert tiny_run(text_file, tmp_path, resume=True, steps=9).train()["resumed_from_step"] == 3


def test_a_loss_that_is_not_finite_keeps_the_last_good_state(text_file, tmp_path):
    run = tiny_run(text_file, tmp_path, steps=9, save_every=2)
    with pytest.raises(UsageError, match="not finite"):
        before_step(run, 5, lambda: run.stepper.model.model.norm.weight.data.fill_(torch.nan)).train()
    assert tiny_run(text_file, tmp_path, resume=True, steps=9).train()["resumed_from_step"] == 4


def test_a_run_that_diverges_fails_and_saves_nothing(command, text_file, tmp_path):
    flags = tiny_flags(text_file, steps=4, learning_rate=100, muon_learning_rate=100)
    assert "diverged" in command("train", *flags, "--out", tmp_path, status=2).err
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_larger_budget_extends_a_finished_run(trained, text_file, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(UsageError, match="Give a larger one"):
        tiny_run(text_file, folder, resume=True, steps=60)
    before = tiny_run(text_file, folder, resume=True).train()  # with no budget, the stored one holds
    after = tiny_run(text_file, folder, resume=True, tokens=160 * 256).train()
    assert (before["steps"], after["resumed_from_step"], after["steps"]) == (80, 80, 160)
    assert after["causal_loss"] < before["causal_loss"]


def test_resume_refuses_other_data_or_settings(trained, text_file, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    (tmp_path / "other.txt").write_text(prose(1500, seed=1), encoding="utf-8")
    with pytest.raises(UsageError, match=r"data or the tokenizer has changed.*--accept-data"):
        tiny_run(tmp_path / "other.txt", folder, resume=True, steps=80)
    with pytest.raises(UsageError, match="seed was 0 and is 1"):
        tiny_run(text_file, folder, resume=True, steps=80, seed=1)
    assert tiny_run(text_file, folder, resume=True, steps=80).train()["resumed_from_step"] == 80
    assert weights(folder) == weights(trained)


def test_resume_starts_afresh_without_a_whole_checkpoint(text_file, tmp_path):
    stopped = tiny_run(text_file, tmp_path, steps=2)
    stopped.folder.begin(stopped.settings, stopped.setup.text, stopped.clock)
    stopped.folder.release()
    (tmp_path / "training" / temp_name("0" * 16)).write_bytes(b"half")
    (tmp_path / "training" / "metrics.jsonl").write_text('{"step": 10}\n{"ste')
    assert tiny_run(text_file, tmp_path, resume=True, steps=2).train()["resumed_from_step"] == 0


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "name", ["training/run.json", "training/metrics.jsonl", "training/state.safetensors", "chat_template.jinja"]
)
def test_a_users_file_in_the_folder_is_never_replaced(text_file, tmp_path, name, resume):
    (tmp_path / "training").mkdir()
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(UsageError, match="another --out"):
        tiny_run(text_file, tmp_path, resume, steps=1).train()
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_the_record_replays_the_run(trained, tmp_path):
    Run(gather_settings(trained / "training" / "run.json", [], {}), tmp_path).train()
    assert weights(tmp_path) == weights(trained)


def test_accepted_data_keeps_the_weights_optimizer_clock_and_tokenizer(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    (other := tmp_path / "other.txt").write_text(prose(900, seed=1).upper(), encoding="utf-8")
    state = load_file(folder / "training" / "state.safetensors")
    assert tiny_run(other, folder, resume=True, accept_data=True).train()["resumed_from_step"] == 80
    torch.testing.assert_close(load_file(folder / "training" / "state.safetensors"), state, rtol=0, atol=0)
    assert tiny_run(other, folder, resume=True, steps=82).train()["steps"] == 82  # it is now the run's data
    assert (folder / "tokenizer.json").read_bytes() == (trained / "tokenizer.json").read_bytes()
    with pytest.raises(UsageError, match="keeps its tokenizer"):
        tiny_run(other, folder, resume=True, vocab_size=999)


def test_a_change_that_no_text_shows_is_a_change_of_data(tmp_path):
    def write(**more):
        turns = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "A heron."}]
        (tmp_path / "a.jsonl").write_text((json.dumps([turns[0], turns[1] | more, *turns]) + "\n") * 40)
        return tmp_path / "a.jsonl"

    tiny_run(write(), tmp_path / "run", routing="dense", steps=1).train()
    with pytest.raises(UsageError, match="has changed since"):
        tiny_run(write(weight=0), tmp_path / "run", resume=True, routing="dense", steps=2)


def test_a_setting_that_adds_tensors_to_a_base_model_is_named(command, trained_dense, text_file, tmp_path):
    flags = [f"--from={trained_dense}", f"--data={text_file}", "--set=depth_layers=[1]", f"--out={tmp_path}"]
    said = command("train", *flags, status=2).err
    assert "layers.1.router" in said and "--set" in said and "download" not in said
