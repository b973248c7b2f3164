import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=12, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# One cache for the run, apart from the user's. Set BYPATH_CACHE to keep compiled kernels between runs.
_cache = tempfile.TemporaryDirectory(prefix="bypath-tests-")
os.environ.setdefault("BYPATH_CACHE", _cache.name)
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HOME"] = str(Path(_cache.name, "hub"))


@pytest.fixture(scope="session", params=["dense", "depth", "experts", "both"])
def routing(request):
    return request.param
