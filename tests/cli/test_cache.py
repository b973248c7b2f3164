"""`bypath cache`: true sizes, and a clearing that harms neither a running process nor a user's file."""

import json
import os
import shutil

import pytest
from support import saved_model, tiny_run

import bypath
from bypath.cache import cache_folder, entry_path, held_entry
from bypath.files import temp_folder, temp_name


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A cache of this test's own. The kernels are loaded first, so that none is compiled again."""
    bypath.Engine(saved_model("experts"), threads=1).generate([[1]], 1)
    shutil.copytree(cache_folder("kernels"), tmp_path / "cache" / "kernels", dirs_exist_ok=True)
    monkeypatch.setenv("BYPATH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_it_lists_and_clears_under_a_running_engine(command, folder):
    expected = bypath.Engine(saved_model("experts"), threads=1).generate([[1, 2]], 9)[0].token_ids
    engine = bypath.Engine(saved_model("experts"), threads=1)
    files = [path for path in folder.rglob("*") if path.is_file()]
    listed = json.loads(command("cache", "--json").out)
    assert listed["bytes"] == sum(map(os.path.getsize, files)) > listed["parts"]["weights"]["bytes"] > 0
    assert listed["parts"]["weights"]["entries"] == 1

    (packed,) = (folder / "weights").iterdir()
    lookalikes = [
        "weights/" + "ab" * 16 + ".int8",
        "text/" + "cd" * 32,
        "kernels/avx2-" + "0" * 16,
        f"weights/{packed.name}.bak",
    ]
    kept = [folder / name for name in ("weights/mine.bin", "notes.txt", *lookalikes)]
    for path in kept:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (folder / "weights" / temp_name("0" * 16)).touch()  # a killed writer's
    with temp_folder(folder / "weights", packed) as temp:
        (temp / "half").touch()
        assert json.loads(command("cache", "--clear", "--json").out)["freed_bytes"] == listed["bytes"]
        assert {path for path in folder.rglob("*") if path.is_file()} == {*kept, temp / "half"}
    assert engine.generate([[1, 2]], 9)[0].token_ids == expected


def test_a_run_keeps_its_tokenizer(command, folder, text_file, tmp_path):
    run = tiny_run(text_file, tmp_path / "out", steps=1)
    assert "Keeping tokens/" in command("cache", "--clear").err
    run.train()
    assert (tmp_path / "out" / "tokenizer.json").is_file()

    # A copy has no lock, like the cache of a run that has ended.
    os.environ["BYPATH_CACHE"] = str(shutil.copytree(folder, tmp_path / "copy"))
    assert "Freed" in command("cache", "--clear").out
    assert not list((tmp_path / "copy" / "tokens").iterdir())


def test_data_is_cut_back_to_the_limit_but_for_the_latest_and_the_wanted(tmp_path, monkeypatch):
    monkeypatch.setenv("BYPATH_CACHE", str(tmp_path))
    monkeypatch.setenv("BYPATH_CACHE_GB", "1e-6")
    (tmp_path / "text").mkdir()
    for key in range(8):
        entry_path("text", key).write_bytes(bytes(600))
        os.utime(entry_path("text", key), (key, key))
    held_entry("text", 0)
    assert [key for key in range(8) if entry_path("text", key).exists()] == [0, 4, 5, 6, 7]
