import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Before any library reads them. Set BYPATH_CACHE to keep compiled kernels between runs.
_cache = tempfile.TemporaryDirectory(prefix="bypath-tests-")
# Tests count what the cache holds, so each process has its own, and shares only the kernels.
_kernels = Path(os.environ.get("BYPATH_CACHE", Path(_cache.name, "shared")), "kernels").resolve()
_kernels.mkdir(parents=True, exist_ok=True)
Path(_cache.name, "kernels").symlink_to(_kernels)
os.environ["BYPATH_CACHE"] = _cache.name
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HOME"] = str(Path(_cache.name, "hub"))
if "PYTEST_XDIST_WORKER" in os.environ:  # two workers whose threads spin on the same cores are ten times slower
    os.environ["OMP_NUM_THREADS"] = "1"

import torch  # noqa: E402
from support import NATIVE_ROUTINGS, ROUTINGS, prose, tiny_run  # noqa: E402

from bypath.cli import main  # noqa: E402

settings.register_profile("quick", max_examples=12, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
TORCH_THREADS = torch.get_num_threads()


@pytest.fixture(autouse=True)
def seeded():
    """A test's draws must not depend on which tests its worker ran before."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def restored_threads():
    """The torch backend sets the count for the whole process, and training gives the same bits only at one count."""
    yield
    torch.set_num_threads(TORCH_THREADS)


@pytest.fixture(scope="session", params=[name for name in ROUTINGS if name != "skipping"])
def routing(request):
    return request.param


@pytest.fixture(scope="session", params=NATIVE_ROUTINGS)
def native_routing(request):
    return request.param


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(prose(1500), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(text_file, tmp_path_factory):
    """A folder with a model that uses both routings, and its tokenizer. Do not change it."""
    folder = tmp_path_factory.mktemp("trained")
    tiny_run(text_file, folder, steps=80, planner="learned").train()
    return folder


@pytest.fixture(scope="session")
def trained_dense(text_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    shape = {"num_hidden_layers": 3, "intermediate_size": 96, "max_position_embeddings": 128}
    tiny_run(text_file, folder, routing="dense", steps=80, row_length=128, **shape).train()
    return folder


@pytest.fixture
def paused_collector():
    """Python discards an interrupt that lands in a collector's callback, and hypothesis installs one."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def command(capsys):
    """Run `bypath` in this process, and return what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert exit.value.code == status, printed.err
        return printed

    return run
