"""The one owner of what `--out` names. A command claims its output before it starts, and holds it until it ends.

A path is judged by where it leads, after links and `..`. A claim is a lock, so it ends with its process.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bypath.errors import UsageError
from bypath.files import (
    atomic_model,
    digest_of,
    failures_named,
    is_temp,
    locked,
    make_writable,
    remove,
    remove_dead_temps,
    temp_name,
)

Sources = Iterable[str | os.PathLike[str] | None]
ELSEWHERE = "Choose another --out."


def resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111, since Path's raises on ~nobody


@contextmanager
def claimed_folder(out: Path, sources: Sources = (), must_be_empty: bool = True) -> Iterator[Path]:
    """Yield the real path of `out`. `sources` are what the command reads."""
    folder = _not_a_source(out, sources)
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{out} is a file, and this command writes a folder. {ELSEWHERE}")
    with _made(folder, out), _exclusive(folder, out):
        if must_be_empty:
            _check_empty(folder, out)
        remove_dead_temps(folder)
        yield folder


@contextmanager
def claimed_file(
    out: Path, sources: Sources = (), may_replace: Callable[[Path], bool] = lambda path: False
) -> Iterator[Path]:
    """Yield a path to write to, which becomes `out` if the block succeeds."""
    path = _not_a_source(out, sources)

    def check_free() -> None:
        if os.path.lexists(path) and not (path.is_file() and may_replace(path)):
            raise UsageError(f"{out} exists, and would be replaced. Move it, or choose another --out.")

    check_free()
    temp = path.with_name(temp_name(digest_of(path.name)[:16]))  # every claim on this file meets at this name
    with _made(temp, out), _exclusive(temp, out), failures_named(out):
        try:
            yield temp / path.name
            check_free()
            (temp / path.name).replace(path)
        finally:
            remove(temp)


@contextmanager
def new_model_in(folder: Path) -> Iterator[Path]:
    """As `atomic_model`, for a claimed folder that must stay empty. Other programs do not heed the claim."""
    with atomic_model(folder) as temp:
        yield temp
        refuse_to_replace(folder, [path.name for path in temp.iterdir()] + ["model*.safetensors*"])


def refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder that already holds something under one of `names`, which are glob patterns."""
    for name in names:
        place = folder / name
        # Unlike glob, lexists sees a link that leads nowhere.
        if taken := [*folder.glob(name), *([place] if os.path.lexists(place) else [])]:
            raise UsageError(f"{taken[0]} exists, and would be replaced. Move it, or choose another --out.")


def _not_a_source(out: Path, sources: Sources) -> Path:
    path = resolved(out)
    for source in filter(None, sources):
        with suppress(OSError):  # one of the two is not there, as a hub id is not
            if path.samefile(resolved(source)):
                raise UsageError(f"--out leads to {source}, which this command reads. {ELSEWHERE}")
    return path


def _check_empty(folder: Path, out: Path) -> None:
    if not all(map(is_temp, folder.iterdir())):
        raise UsageError(f"{out} is not an empty folder. {ELSEWHERE}")


@contextmanager
def _made(folder: Path, out: Path) -> Iterator[None]:
    """The folders that this makes go again if they stay empty, unless another command has claimed them."""
    new = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        if not make_writable(folder):
            raise UsageError(f"Cannot write to {out}. {ELSEWHERE}")
        yield
    finally:
        for path in new:
            with suppress(OSError), locked(path) as is_mine:
                if is_mine is not False:
                    path.rmdir()


@contextmanager
def _exclusive(folder: Path, out: Path) -> Iterator[None]:
    with locked(folder) as is_mine:
        if is_mine is False or not folder.is_dir():
            raise UsageError(f"Another Bypath command is writing to {out}. Wait for it, or choose another --out.")
        yield
