"""What the cache folder holds, and clearing it while other Bypath processes run.

An engine keeps its files open, so deleting them cannot harm it. A training run reads its files again, so it locks them.
"""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bypath.files import cache_folder, is_draft, is_in_use

KINDS = {
    "weights": "Models packed for the engine",
    "gguf": "GGUF files, as imported",
    "kernels": "Compiled kernels",
    "tokens": "Trained tokenizers and tokenized data",
    "text": "Text streamed from hub data sets",
}
# BYPATH_CACHE may name a folder that holds other things too. All of ours are named by a hash.
OURS = re.compile(r"([0-9a-f]{32}|[0-9a-f]{64})(\.\w+)*|[\w.-]+-[0-9a-f]{16}")
ABANDONED_SECONDS = 3600  # a younger draft may still be being written


class Usage(NamedTuple):
    entries: int
    bytes: int


def usage(kind: str) -> Usage:
    paths = list(entries(kind))
    return Usage(sum(path.suffix != ".sha256" for path in paths), sum(map(_size, paths)))


def clear(kind: str) -> bool:
    """Return False, and delete nothing, if a running process needs this part of the cache."""
    if is_in_use(cache_folder(kind)):
        return False
    for path in entries(kind):
        with suppress(FileNotFoundError):  # another process was quicker
            if is_draft(path) and time.time() - path.stat().st_ctime < ABANDONED_SECONDS:
                continue
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    return True


def entries(kind: str) -> Iterator[Path]:
    folder = cache_folder(kind)
    return (
        path for path in (folder.iterdir() if folder.is_dir() else ()) if OURS.fullmatch(path.name) or is_draft(path)
    )


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return sum(map(_size, path.iterdir())) if path.is_dir() and not path.is_symlink() else path.lstat().st_size
    return 0
