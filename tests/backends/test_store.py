"""The packed file and the compiled kernels: reused when whole, rebuilt when not, and never required."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from support import new_model, open_packed, run_python, saved_model

import bypath
from bypath.cache import cache_folder
from bypath.errors import UsageError


@pytest.fixture
def packed_files(tmp_path, monkeypatch):
    bypath.Engine(saved_model("dense"))  # compiled once, into the shared cache
    monkeypatch.setenv("BYPATH_CACHE", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache" / "weights").iterdir())


def scores(folder):
    return bypath.Engine(folder).score([1, 2], [3, 4, 5])


def overwrite_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\xff" * 4096)


def truncate_quietly(path):
    state = path.stat()
    os.truncate(path, state.st_size // 2)
    os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))


@pytest.mark.parametrize("damage", [overwrite_middle, truncate_quietly, lambda path: path.write_bytes(b"")])
def test_a_damaged_file_is_rebuilt(packed_files, damage):
    expected = scores(saved_model("both"))
    (path,) = packed_files()
    whole, inode = path.read_bytes(), path.stat().st_ino
    assert scores(saved_model("both")) == expected
    assert path.stat().st_ino == inode
    damage(path)
    assert scores(saved_model("both")) == expected
    assert path.read_bytes() == whole


def test_damaged_compiled_code_is_never_run(tmp_path):
    expected = scores(saved_model("dense"))
    shutil.copytree(cache_folder("kernels"), tmp_path / "kernels")
    damaged = list(tmp_path.glob("kernels/*/enter-*/**/*.nbc"))
    for path in damaged:
        overwrite_middle(path)
    script = f"import bypath; print(bypath.Engine({str(saved_model('dense'))!r}).score([1, 2], [3, 4, 5]))"
    assert damaged and run_python(script, BYPATH_CACHE=str(tmp_path)) == str(expected)


def test_a_changed_source_is_packed_again(packed_files, tmp_path):
    new_model("both", seed=1).save_pretrained(tmp_path / "model")
    before = scores(tmp_path / "model")
    new_model("both").save_pretrained(tmp_path / "model")
    assert scores(tmp_path / "model") == scores(saved_model("both")) != before


def test_the_cache_is_capped(packed_files, monkeypatch):
    size = open_packed(saved_model("dense"), "f32").layout.size
    monkeypatch.setenv("BYPATH_CACHE_GB", str(1.35 * size / 1e9))
    (mine := packed_files()[0].with_name("ab" * 16 + ".int8")).write_bytes(bytes(size))
    for weights in ("int8", "f32", "int4"):
        open_packed(saved_model("dense"), weights)
    mine.unlink()  # which fails if it was evicted
    assert [path.suffix for path in packed_files()] in ([".f32", ".int4"], [".int4", ".f32"])


def test_weights_that_are_not_finite_are_refused(tmp_path):
    model = new_model("dense")
    model.model.norm.weight.data[3] = float("nan")
    model.save_pretrained(tmp_path)
    for opener in (bypath.Engine, bypath.load):
        with pytest.raises(UsageError, match=r"model\.norm\.weight"):
            opener(tmp_path)


def test_a_warm_start_imports_no_torch_and_compiles_nothing(trained):
    (expected,) = bypath.Engine(trained).generate(["The"], 5)
    script = f"""
        import sys, bypath
        from numba.core import event
        with event.install_recorder("numba:compile") as compiled:
            print(bypath.Engine({str(trained)!r}).generate(["The"], 5)[0].token_ids)
        print(len(compiled.buffer), {{"torch", "transformers", "ml_dtypes"}} & sys.modules.keys())
    """
    assert run_python(script).splitlines() == [str(expected.token_ids), "0 set()"]


def test_a_first_start_compiles_the_step_in_another_process(tmp_path):
    script = f"""
        import bypath
        from numba.core import event
        with event.install_recorder("numba:compile") as compiled:
            print(bypath.Engine({str(saved_model("dense"))!r}).score([1, 2], [3, 4, 5]))
        print(len(compiled.buffer))
    """
    assert run_python(script, BYPATH_CACHE=str(tmp_path)).splitlines() == [str(scores(saved_model("dense"))), "0"]


def test_editing_a_comment_packs_nothing_again(tmp_path):
    shutil.copytree(Path(bypath.__file__).parent, tmp_path / "bypath", ignore=shutil.ignore_patterns("__pycache__"))
    for path in (tmp_path / "bypath").rglob("*.py"):
        path.write_text(path.read_text("utf-8") + "# A comment.\n", "utf-8")
    packed = open_packed(saved_model("moe"), "int8").files[0].path
    script = f"""
        from bypath.backends.cpu import store
        from bypath.checkpoint.source import open_source
        store.Packer = None
        print(store.__file__, store.Store(open_source({str(saved_model("moe"))!r}), "int8").open().files[0].path)
    """
    assert run_python(script, PYTHONPATH=str(tmp_path)) == f"{tmp_path / 'bypath/backends/cpu/store.py'} {packed}"


@pytest.mark.parametrize("when", ["before", "while"])
def test_a_full_disk_gives_a_clear_error_and_the_next_start_works(packed_files, monkeypatch, when):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched:
        if when == "before":
            patched.setattr("shutil.disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1000))
        else:
            patched.setattr("bypath.backends.cpu.writer.Writer.put_swiglu", full)
        with pytest.raises(UsageError, match="MB free" if when == "before" else "No space left"):
            bypath.Engine(saved_model("moe"), expert_bytes=10**6)
        assert packed_files() == []
        if when == "before":  # with no limit on its memory, a model that fits is packed there
            in_memory = scores(saved_model("moe"))
    assert len(scores(saved_model("moe"))) == 3 and (when == "while" or scores(saved_model("moe")) == in_memory)


def test_it_runs_when_nothing_is_writable(tmp_path):
    (tmp_path / "file").touch()
    script = f"import bypath; print(bypath.Engine({str(saved_model('both'))!r}).score([1, 2], [3, 4, 5]))"
    assert run_python(script, BYPATH_CACHE=str(tmp_path / "file" / "cache")) == str(scores(saved_model("both")))
