"""Text as two memory-mapped token streams, for training and held out. Memory does not grow with the text.

The last part of every source is held out, and the tokenizer never sees it.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from bypath.checkpoint.controls import guarded_tokenizer, unguarded
from bypath.checkpoint.tokenizer import (
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    continuing,
    read_tokenizer,
    special_tokens,
    start_ids,
    template_texts,
)
from bypath.data.bpe import write_tokenizer
from bypath.data.sources import Piece
from bypath.data.survey import Survey
from bypath.data.survey import survey as survey
from bypath.files import derived_file, digest_of, writable_cache

log = logging.getLogger("bypath")

HELD_OUT_SHARE = 0.05
PROMPT_TOKENS = 32  # unscored in each window for every model, so that twins score the same tokens
TOKENIZER_CHARACTERS = 20_000_000  # about the most that a tokenizer is trained on
BATCH_CHARACTERS = 2**18
DATA_VERSION = 2  # first_release.py has version 1
LAYOUT = 2  # of the cached streams


@dataclass(frozen=True)
class Corpus:
    train: np.ndarray
    held_out: np.ndarray
    tokenizer_folder: Path
    vocab: int
    separator: int | None  # the id that follows each document
    hashes: dict[str, str]  # of each source's text, and of the tokenizer


def prepare(found: Survey, tokenizer_folder: Path | None, vocab_size: int, held_out_share: float) -> Corpus:
    """Train a tokenizer unless one is given, and tokenize. Both results are cached."""
    folder = tokenizer_for(found, tokenizer_folder, vocab_size, held_out_share)
    tokenizer = read_tokenizer(folder)

    def documents(pieces: Iterable[Piece], separator: int | None) -> Iterator[list[int]]:
        for ids, ends_document in encode(pieces, tokenizer):
            yield _ended(ids, separator, tokenizer) if ends_document and separator is not None else ids

    return token_streams(found, held_out_share, folder, tokenizer, end_id(tokenizer, folder), documents, DATA_VERSION)


def token_streams(
    found: Survey,
    held_out_share: float,
    folder: Path,
    tokenizer: Tokenizer,
    separator: int | None,
    to_ids: Callable[[Iterable[Piece], int | None], Iterator[list[int]]],
    version: int,
) -> Corpus:
    vocab, hashes = vocab_of(tokenizer), corpus_hashes(found, tokenizer, separator)
    dtype = np.min_scalar_type(vocab - 1)

    def write_stream(held_out: bool, path: Path) -> None:
        if not held_out:
            log.info(f"Tokenizing {sum(found.characters):,} characters.")
        with path.open("wb") as file:
            for ids in to_ids(found.pieces(held_out_share, held_out), separator):
                file.write(np.array(ids, dtype).tobytes())

    streams = []
    for held_out in (False, True):
        name = digest_of([LAYOUT, version, found.hashes, held_out_share, hashes["tokenizer"], held_out])
        streams.append(mapped(writable_cache("tokens") / f"{name}.tokens", dtype, partial(write_stream, held_out)))
    return Corpus(streams[0], streams[1], folder, vocab, separator, hashes)


def tokenizer_for(found: Survey, given: Path | None, vocab_size: int, held_out_share: float) -> Path:
    """The folder whose tokenizer files the model is saved with. It has a chat template if the data has chats."""
    if given is None:
        folder = writable_cache("tokens") / digest_of([LAYOUT, found.hashes, held_out_share, vocab_size])
        write_tokenizer(sample(found, held_out_share), vocab_size, found.chats, folder)
        return folder
    if not found.chats or template_texts(given):
        return given
    log.info("The model has no chat template, so it gets a plain one.")
    files = {name: (given / name).read_bytes() for name in TOKENIZER_FILES if (given / name).is_file()}
    files[TEMPLATE_FILES["default"]] = found.sources[0].chat_format.template.text.encode()
    folder = writable_cache("tokens") / digest_of([repr(files)])
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        derived_file(folder / name, partial(Path.write_bytes, data=content))
    return folder


def end_id(tokenizer: Tokenizer, folder: Path) -> int | None:
    return tokenizer.token_to_id(special_tokens(folder).get("eos_token", ""))


def vocab_of(tokenizer: Tokenizer) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def corpus_hashes(found: Survey, tokenizer: Tokenizer, separator: int | None) -> dict[str, str]:
    hashes = {source.name: digest for source, digest in zip(found.sources, found.hashes)}
    return hashes | {"tokenizer": digest_of([tokenizer.to_str(), separator])}


def mapped(path: Path, dtype: np.dtype, write: Callable[[Path], None]) -> np.ndarray:
    """A cached array, which `write` makes if it is missing or damaged."""
    return np.memmap(path, dtype, "r") if derived_file(path, write).stat().st_size else np.empty(0, dtype)


def encode(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[tuple[list[int], bool]]:
    """Each piece's ids, and whether it ends a document. Only a chat template's own special tokens count as such.

    Plain text starts as a prompt would, with the tokenizer's BOS if it has one.
    """
    start, later = start_ids(tokenizer), continuing(tokenizer)
    for (is_chat, starts_document), alike in groupby(pieces, lambda piece: (piece.is_chat, piece.starts_document)):
        reader = tokenizer if starts_document else later
        for batch in batched(alike):
            texts = [piece.text for piece in batch]
            if is_chat:
                encoded = [guarded_tokenizer(reader).encode(text)[0] for text in texts]
            else:
                encoded = [start * starts_document + ids for ids in _encode_as_text(reader, texts)]
            yield from zip(encoded, (piece.ends_document for piece in batch))


def _encode_as_text(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    tokenizer.encode_special_tokens = True
    try:
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    finally:
        tokenizer.encode_special_tokens = False


def _ended(ids: list[int], separator: int, tokenizer: Tokenizer) -> list[int]:
    """A chat whose last turn ends with the separator needs no second one."""
    for at in range(max(len(ids) - 3, 0), len(ids)):
        if ids[at] == separator and not tokenizer.decode(ids[at + 1 :]).strip():
            return ids[: at + 1]
    return [*ids, separator]


def batched(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def sample(found: Survey, held_out_share: float) -> Iterator[str]:
    """Pieces spread evenly over the training text."""
    rate, credit = TOKENIZER_CHARACTERS / sum(found.characters), 0.0
    for text, *_ in found.pieces(held_out_share, held_out=False):
        credit += rate * len(text)
        if credit > 0:
            credit -= len(text)
            yield unguarded(text)
