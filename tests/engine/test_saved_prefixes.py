"""The prefix cache across restarts."""

import os
import stat

import pytest
from support import NATIVE_ROUTINGS, new_model, random_ids, watched_run

from bypath.engine import saved_prefixes
from bypath.engine.runtime import Runtime
from bypath.engine.saved_prefixes import SavedPrefixes
from bypath.errors import UsageError

PROMPT = random_ids(300).tolist()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def saved(routing="dense", seed=0):
        if not (folder := tmp_path_factory.getbasetemp() / f"saved-{routing}-{seed}").exists():
            new_model(routing, seed, max_position_embeddings=1024).save_pretrained(folder)
        return folder

    return saved


def started(model, folder, **options):
    saved = SavedPrefixes(Runtime(model, **{"cached_prefixes": 4, "threads": 1} | options), folder)
    saved.load()
    return saved


def served_once(model, folder, prompt=PROMPT):
    """Its files."""
    watched_run((saved := started(model, folder)).runtime, prompt)
    saved.save()
    return list(folder.glob("*.prefix"))


def cached(saved, prompt=PROMPT, scope=None):
    request, found = watched_run(saved.runtime, prompt, scope=scope)
    assert found == watched_run(Runtime(saved.runtime.folder.path, threads=1), prompt)[1] or not request.cached_tokens
    return request.cached_tokens


@pytest.mark.parametrize("routing", NATIVE_ROUTINGS)
def test_a_restart_reuses_what_a_running_engine_would_with_the_same_bits(models, tmp_path, routing):
    running = started(models(routing), tmp_path)
    turn = watched_run(running.runtime, PROMPT)[0].tokens + PROMPT[-40:]
    running.save()
    restarted = started(models(routing), tmp_path)
    found = [[cached(saved, prompt) for prompt in (PROMPT, turn, PROMPT[:290])] for saved in (running, restarted)]
    assert found[0] == found[1] and found[0][0] > 250


def test_the_files_are_private_and_a_shared_folder_is_refused(models, tmp_path):
    (file,) = served_once(models(), tmp_path / "new")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    file.parent.chmod(0o777)
    with pytest.raises(UsageError, match="you alone"):
        started(models(), file.parent)


def test_another_model_format_or_user_finds_nothing_and_removes_nothing(models, tmp_path):
    (file,) = served_once(models(), tmp_path)
    for other in (started(models(seed=1), tmp_path), started(models(), tmp_path, weights="int6")):
        assert cached(other) == 0
        other.save()
        (own,) = tmp_path.glob(f"{other.runtime.backend.state_key[:16]}*")
        own.write_bytes(file.read_bytes())  # even under its name
    assert cached(started(models(seed=1), tmp_path)) == cached(started(models(), tmp_path), scope="bob") == 0
    assert cached(started(models(), tmp_path)) == len(PROMPT) - 1


@pytest.mark.parametrize("at", [0, 33, 100, -2000, -1])
@pytest.mark.parametrize("damage", ["flipped", "cut", "longer"])
def test_a_damaged_file_is_never_trusted(models, tmp_path, damage, at):
    (file,) = served_once(models(), tmp_path)
    whole = bytearray(file.read_bytes())
    whole[at] ^= damage == "flipped"
    file.write_bytes({"flipped": whole, "cut": whole[:at], "longer": whole[:at] + b"\1" + whole[at:]}[damage])
    assert cached(started(models(), tmp_path)) == 0


def test_the_folder_is_bounded_and_other_files_stay(models, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    (first,) = served_once(models(), tmp_path)
    os.utime(first, (0, 0))
    monkeypatch.setattr(saved_prefixes, "MOST_BYTES", int(1.9 * first.stat().st_size))
    (second,) = served_once(models(seed=1), tmp_path)
    assert second != first and (tmp_path / "notes.txt").read_text() == "mine"


def test_a_save_that_gives_way_to_a_request_leaves_no_file(models, tmp_path):
    watched_run((saved := started(models(), tmp_path)).runtime, PROMPT)
    saved.save(is_wanted_elsewhere=lambda: True)
    assert not list(tmp_path.iterdir())
