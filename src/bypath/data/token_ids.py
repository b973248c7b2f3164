"""Data that is token ids already: a NumPy array, a file of bare integers, or a table's column of lists.

The ids travel as text, a character for each, so that they are counted, hashed and held out as any text is.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bypath.data.text import PIECE_CHARACTERS
from bypath.errors import UsageError

SUFFIXES, COLUMN = (".npy", ".bin"), "input_ids"
FIRST_CHARACTER, MOST_IDS = 2**16, 2**20  # the planes of Unicode past the first
# The shards of llm.c and modded-nanogpt start with a mark for their type.
LLM_C_MARKS, LLM_C_HEADER_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024


class TokenIds(str):
    """A document of a table."""


def as_text(values: Any, owner: str) -> TokenIds:
    try:
        ids = np.asarray(values)
    except ValueError:  # lists of several lengths
        ids = np.zeros(())
    if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < MOST_IDS)):
        raise UsageError(f"{owner} must be whole numbers from 0 to {MOST_IDS - 1:,}, with no padding below 0.")
    return TokenIds((ids.astype("<u4") + FIRST_CHARACTER).astype("<u4").tobytes().decode("utf-32-le"))


def as_ids(text: str, vocab: int) -> list[int]:
    ids = np.frombuffer(text.encode("utf-32-le"), "<u4") - FIRST_CHARACTER
    if (largest := ids.max(initial=0)) >= vocab:
        raise UsageError(
            f"The data holds the id {largest:,}, and the tokenizer has {vocab:,}. Give the one that made it."
        )
    return ids.tolist()


def file_pieces(path: Path) -> Iterator[tuple[str, bool]]:
    """One stream, whatever the array's shape. The last piece is marked."""
    try:
        ids = np.load(path, mmap_mode="r", allow_pickle=False) if path.suffix.lower() == ".npy" else _bare(path)
    except (ValueError, EOFError) as error:
        raise UsageError(f"{path} is no array of token ids: {error}") from error
    if not isinstance(ids, np.ndarray):
        raise UsageError(f"{path} holds several arrays. Save one with numpy.save.")
    for start in range(0, ids.size, PIECE_CHARACTERS):
        yield (
            as_text(ids.flat[start : start + PIECE_CHARACTERS], f"The ids in {path}"),
            start + PIECE_CHARACTERS >= ids.size,
        )


def _bare(path: Path) -> np.ndarray:
    """Of 16 or 32 bits. Read as 32, two ids of 16 are nearly always too large to be one."""
    first = np.fromfile(path, "<i4", PIECE_CHARACTERS)
    if kind := LLM_C_MARKS.get(next(iter(first.tolist()), 0)):
        return np.memmap(path, kind, "r", LLM_C_HEADER_BYTES)
    if len(first) > 1 and np.isin(first[1::2], (0, -1)).all():
        raise ValueError("its numbers seem to have 64 bits. Save them with numpy.save, as .npy.")
    is_wide = path.stat().st_size % 4 == 0 and 2 * (abs(first) < MOST_IDS).sum() > len(first)
    return np.memmap(path, "<i4" if is_wide else "<u2", "r")
