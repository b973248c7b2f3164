"""The compiled entry point, from the cache if it is there.

Numba's cache notices changes to one file only, so its folder is named after all the kernels' sources and the target.
"""

import hashlib
import logging
import pickle
import shutil
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numba

from bypath.engine import formats
from bypath.engine.kernels import forward
from bypath.engine.kernels.isa import ISA, TARGET
from bypath.engine.kernels.memory import OPTIONS
from bypath.files import cache_folder, make_writable

log = logging.getLogger("bypath")
_compiling = threading.Lock()


def native_step() -> Callable[[int, int], None]:
    with _compiling:
        return _load_or_compile()


@cache
def _load_or_compile() -> Callable[[int, int], None]:
    sources = [path.read_bytes() for path in (*sorted(Path(__file__).parent.glob("*.py")), Path(formats.__file__))]
    digest = hashlib.sha256(repr((sources, TARGET, numba.__version__)).encode()).hexdigest()
    folder = cache_folder("kernels") / f"{ISA.name}-{digest[:16]}"
    if not any(folder.glob("*/*.nbc")):
        log.info(f"Compiling the engine for {ISA.name}. This takes about a quarter of a minute, once.")
    if not make_writable(folder):
        return _compile(None)
    try:
        return _compile(folder)
    except (OSError, EOFError, pickle.UnpicklingError):  # a damaged cache, or a full disk
        shutil.rmtree(folder, ignore_errors=True)
        return _compile(None)


def _compile(folder: Path | None) -> Callable[[int, int], None]:
    function = numba.njit(nogil=True, **OPTIONS)(forward.enter)
    if folder is not None:
        # The setting is global, and read only here; other users of Numba in this process get theirs back.
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            function.enable_caching()
        finally:
            numba.config.CACHE_DIR = theirs
    return function.compile("void(int64, int64)")
