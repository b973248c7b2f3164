"""Text as two memory-mapped token streams, for training and held out. Memory does not grow with the text.

The last part of every source is held out, and the tokenizer never sees it.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from bypath.cache import code_digest, derived_folder, held_entry
from bypath.checkpoint.chat import guarded_tokenizer
from bypath.checkpoint.controls import unguarded
from bypath.checkpoint.snapshot import TEMPLATE_FILES, TOKENIZER_FILES, Folder
from bypath.checkpoint.tokenizer import (
    continuing,
    copy_tokenizer,
    read_tokenizer,
    special_tokens,
    start_ids,
    template_texts,
)
from bypath.data.bpe import write_tokenizer
from bypath.data.sources import Piece
from bypath.data.survey import Survey
from bypath.data.survey import survey as survey
from bypath.data.tally import counted
from bypath.data.token_ids import as_ids
from bypath.errors import log
from bypath.files import digest_of

HELD_OUT_SHARE = 0.05
PROMPT_TOKENS = 32  # unscored in each window for every model, so that twins score the same tokens
TOKENIZER_CHARACTERS = 20_000_000  # about the most that a tokenizer is trained on
BATCH_CHARACTERS = 2**18
READING_CODE = ("data/*.py", "checkpoint/*.py")  # all that decides which tokens a file gives
PARTS = ("train", "held_out")


@dataclass(frozen=True)
class Corpus:
    train: np.ndarray
    held_out: np.ndarray
    tokenizer_folder: Folder
    vocab: int
    separator: int | None  # the id that follows each document


def prepare(found: Survey, tokenizer_folder: Folder | None, vocab_size: int, held_out_share: float) -> Corpus:
    """Train a tokenizer unless one is given, and tokenize. Both results are cached."""
    folder = tokenizer_for(found, tokenizer_folder, vocab_size, held_out_share)
    tokenizer = read_tokenizer(folder)
    vocab, separator = vocab_of(tokenizer), end_id(tokenizer, folder)
    dtype = np.min_scalar_type(vocab - 1)
    if lost := sum(found.incomplete_chats):
        log.warning(
            f"In {counted(lost, 'conversation')}, the chat template leaves out reasoning or other words of an answer. "
            "--set conversations=true trains on whole answers."
        )

    def write(target: Path) -> None:
        log.info(f"Tokenizing {sum(found.characters):,} characters.")
        for part in PARTS:
            with (target / part).open("wb") as file:
                for ids, ends in encode(found.pieces(held_out_share, held_out=part != "train"), tokenizer):
                    ids = _ended(ids, separator, tokenizer) if ends and separator is not None else ids
                    file.write(np.array(ids, dtype).tobytes())

    cached = derived_folder(tokens_entry(found, folder, "streams", held_out_share), write)
    return Corpus(mapped(cached / PARTS[0], dtype), mapped(cached / PARTS[1], dtype), folder, vocab, separator)


def tokenizer_for(found: Survey, given: Folder | None, vocab_size: int, held_out_share: float) -> Folder:
    """The folder whose tokenizer files the model is saved with. It has a chat template if the data has chats."""
    if given is None:
        train = partial(write_tokenizer, sample(found, held_out_share), vocab_size, found.chats)
        return derived_folder(tokens_entry(found, None, "tokenizer", held_out_share, vocab_size), train)
    if not found.chats or template_texts(given):
        return given
    log.info("The model has no chat template, so it gets a plain one.")
    text = found.sources[0].chat_format.template.text

    def write(target: Path) -> None:
        copy_tokenizer(given, target)
        (target / TEMPLATE_FILES["default"]).write_text(text, encoding="utf-8")

    return derived_folder(held_entry("tokens", [_tokenizer_files(given), text]), write)


def tokens_entry(found: Survey, tokenizer: Folder | None, *settings: object) -> Path:
    """The place in the cache for what this code makes of this data."""
    reading = [(source.columns.named, source.columns.prefer_chats) for source in found.sources]
    files = _tokenizer_files(tokenizer) if tokenizer else None
    key = [code_digest(*READING_CODE), found.file_hashes, found.text_hashes, reading, files, settings]
    return held_entry("tokens", key)


def _tokenizer_files(folder: Folder) -> str:
    files = [folder / name for name in (*TOKENIZER_FILES, "config.json")]
    return digest_of([file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest() for file in files])


def end_id(tokenizer: Tokenizer, folder: Folder) -> int | None:
    return tokenizer.token_to_id(special_tokens(folder).get("eos_token", ""))


def vocab_of(tokenizer: Tokenizer) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def tokenizer_hash(folder: Folder) -> str:
    tokenizer = read_tokenizer(folder)
    return digest_of([tokenizer.to_str(), end_id(tokenizer, folder)])


def mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)


def encode(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[tuple[list[int], bool]]:
    """Each piece's ids, and whether it ends a document. Only a chat template's own special tokens count as such.

    Plain text starts as a prompt would, with the tokenizer's BOS if it has one.
    """
    start, later = start_ids(tokenizer), continuing(tokenizer)
    vocab = cache(partial(vocab_of, tokenizer))
    for (template, starts_document, are_ids), alike in groupby(pieces, lambda piece: piece[2:]):
        reader = tokenizer if starts_document else later
        for batch in batched(alike):
            texts = [piece.text for piece in batch]
            if are_ids:
                encoded = [as_ids(text, vocab()) for text in texts]
            elif template:
                encoded = [guarded_tokenizer(reader, template).encode(text) for text in texts]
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
