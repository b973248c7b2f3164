"""`eval --held-out` scores what the model's own run held out, and never what it was trained on."""

import json
import shutil

import pytest
from support import prose, tiny_run

from bypath.checkpoint.snapshot import Snapshot
from bypath.errors import UsageError
from bypath.evaluate.held_out import held_out_text


def held_out(run, data):
    return [piece.text for piece in held_out_text(Snapshot(run), [str(data)], []).pieces()]


def test_the_runs_own_share_counts_and_a_changed_file_is_refused(tmp_path):
    (data := tmp_path / "a.txt").write_text(text := prose(900), encoding="utf-8")
    tiny_run(data, tmp_path / "run", routing="dense", steps=1, held_out_share=0.01).train()
    assert held_out(tmp_path / "run", data) == [text[-(len(text) // 100) :]]
    data.write_text(text[:9000], encoding="utf-8")
    with pytest.raises(UsageError, match="has changed since training"):
        held_out(tmp_path / "run", data)


def test_a_hub_data_set_is_streamed_as_far_as_the_run_did(tmp_path, monkeypatch, trained):
    monkeypatch.setattr("bypath.data.hub.hub_rows", lambda name: ({"text": f"{at:09} "} for at in range(10**6)))
    tiny_run("owner/numbers", tmp_path, routing="dense", steps=1, hub_characters=20_000).train()
    assert held_out(tmp_path, "owner/numbers") == [f"{at:09} " for at in range(1900, 2000)]
    with pytest.raises(UsageError, match="no record of training"):
        held_out(trained, "owner/numbers")


def test_of_files_with_one_conversation_each_only_the_held_out_ones_are_scored(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(10, 40):
        (tmp_path / "data" / f"{number}.json").write_text(json.dumps({"prompt": "Who?", "completion": f"No. {number}"}))
    tiny_run(tmp_path / "data", tmp_path / "run", routing="dense", steps=1).train()
    expected = [f"User: Who?\nAssistant: No. {number}<|endoftext|>\n" for number in (11, 31)]
    assert held_out(shutil.move(tmp_path / "run", tmp_path / "moved"), tmp_path / "data") == expected
    (tmp_path / "data" / "10.json").unlink()
    with pytest.raises(UsageError, match="all of the run's files"):
        held_out(tmp_path / "moved", tmp_path / "data")


def test_eval_scores_the_files_own_bytes(command, trained_dense, tmp_path):
    (tmp_path / "a.txt").write_text(text := "#" + " \n-a\t\t\n+e\u0301\u00a0\u2126  \n" * 3, encoding="utf-8")
    printed = command("eval", trained_dense, f"--data={tmp_path / 'a.txt'}", "--prompt-tokens=1", "--json").out
    assert json.loads(printed)["bytes"] == len(text.encode()) - 1


def test_no_other_folder_and_no_accepted_change_makes_training_text_count_as_held_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "a.txt").write_text(text := prose(900), encoding="utf-8")
    tiny_run("a.txt", tmp_path / "run", routing="dense", steps=1).train()
    data.write_text(text[:20000], encoding="utf-8")
    monkeypatch.chdir(tmp_path / "run")
    for steps in (2, 3, None):
        with pytest.raises(UsageError, match="has changed since training"):
            held_out(tmp_path / "run", data)
        if steps:
            with (tmp_path / "run" / "training" / "metrics.jsonl").open("a") as metrics:
                metrics.write('{"step\n')  # which a resume passes over
            tiny_run(data, tmp_path / "run", True, True, routing="dense", steps=steps).train()
