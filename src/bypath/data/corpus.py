"""Text as two memory-mapped token streams, for training and held out. Memory does not grow with the text.

The last part of every source is held out, and the tokenizer never sees it.
"""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from bypath.checkpoint.tokenizer import read_tokenizer, special_tokens
from bypath.data.bpe import train_tokenizer
from bypath.data.sources import Piece, TextSource
from bypath.errors import UsageError
from bypath.files import atomic_file, digest_of, writable_cache

log = logging.getLogger("bypath")

HELD_OUT_SHARE = 0.05
PROMPT_TOKENS = 32  # unscored in each window for every model, so that twins score the same tokens
TOKENIZER_CHARACTERS = 20_000_000  # about the most that a tokenizer is trained on
BATCH_CHARACTERS = 2**18
LAYOUT = 1  # of the cached streams


@dataclass(frozen=True)
class Survey:
    """What one pass over the sources finds."""

    sources: Sequence[TextSource]
    characters: Sequence[int]
    hashes: Sequence[str]
    chats: bool  # whether any record is a conversation

    def pieces(self, held_out_share: float, held_out: bool) -> Iterator[Piece]:
        """Each source's last `held_out_share`, or all that comes before it."""
        for source, characters in zip(self.sources, self.characters):
            ahead = characters - int(characters * held_out_share)
            for text, ends_document, is_chat in source.pieces():
                cut = min(max(ahead, 0), len(text))
                ahead -= len(text)
                if part := text[cut:] if held_out else text[:cut]:
                    yield Piece(part, ends_document or (not held_out and ahead <= 0), is_chat)


@dataclass(frozen=True)
class Corpus:
    train: np.ndarray
    held_out: np.ndarray
    tokenizer_folder: Path
    separator: int | None  # the id that follows each document
    hashes: dict[str, str]  # of each source's text, and of the tokenizer


def survey(sources: Sequence[TextSource]) -> Survey:
    characters, hashes, chats = [], [], False
    for source in sources:
        count, digest = 0, hashlib.sha256()
        for text, ends_document, is_chat in source.pieces():
            count, chats = count + len(text), chats or is_chat
            digest.update(text.encode() + b"\0" * (ends_document + 2 * is_chat))
        if source.named and not count:
            raise UsageError(f"{source.name} holds no text.")
        characters.append(count)
        hashes.append(digest.hexdigest())
    if not any(characters):
        raise UsageError("Every file of the data is empty.")
    return Survey(sources, characters, hashes, chats)


def prepare(found: Survey, tokenizer_folder: Path | None, vocab_size: int, held_out_share: float) -> Corpus:
    """Train a tokenizer unless one is given, and tokenize. Both results are cached."""
    root = writable_cache("tokens")
    text_key = [LAYOUT, found.hashes, held_out_share]
    if tokenizer_folder is None:
        tokenizer_folder = root / digest_of([text_key, vocab_size])
        if not (tokenizer_folder / "tokenizer.json").is_file():
            log.info(f"Training a tokenizer of {vocab_size:,} tokens.")
            tokenizer_folder.mkdir(exist_ok=True)
            train_tokenizer(_sample(found, held_out_share), vocab_size, found.chats, tokenizer_folder)

    tokenizer = read_tokenizer(tokenizer_folder)
    separator = tokenizer.token_to_id(special_tokens(tokenizer_folder).get("eos_token", ""))
    tokenizer_hash = digest_of([tokenizer.to_str(), separator])
    dtype = np.min_scalar_type(max(tokenizer.get_vocab().values()))
    streams = []
    for held_out in (False, True):
        path = root / f"{digest_of([text_key, tokenizer_hash, held_out])}.tokens"
        if not path.is_file():
            if not held_out:
                log.info(f"Tokenizing {sum(found.characters):,} characters.")
            with atomic_file(path) as draft, draft.open("wb") as file:
                for ids, ends_document in encode(found.pieces(held_out_share, held_out), tokenizer):
                    file.write(np.array(ids + [separator] * (ends_document and separator is not None), dtype).tobytes())
        streams.append(np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype))
    hashes = {source.name: digest for source, digest in zip(found.sources, found.hashes)}
    return Corpus(streams[0], streams[1], tokenizer_folder, separator, hashes | {"tokenizer": tokenizer_hash})


def encode(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[tuple[list[int], bool]]:
    """Each piece's ids, and whether it ends a document. Outside chats, what spells a special token stays text."""
    for batch in (batch for _, alike in groupby(pieces, attrgetter("is_chat")) for batch in _batches(alike)):
        tokenizer.encode_special_tokens = not batch[0].is_chat
        encodings = tokenizer.encode_batch_fast([piece.text for piece in batch], add_special_tokens=False)
        yield from ((encoding.ids, piece.ends_document) for encoding, piece in zip(encodings, batch))


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _sample(found: Survey, held_out_share: float) -> Iterator[str]:
    """Pieces spread evenly over the training text."""
    rate, credit = TOKENIZER_CHARACTERS / sum(found.characters), 0.0
    for text, *_ in found.pieces(held_out_share, held_out=False):
        credit += rate * len(text)
        if credit > 0:
            credit -= len(text)
            yield text
