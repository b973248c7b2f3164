"""Conversations as two memory-mapped runs of examples, for training and held out."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.data.corpus import LAYOUT, Corpus, corpus_hashes, end_id, mapped, tokenizer_for, vocab_of
from bypath.data.documents import Conversation
from bypath.data.sources import TextSource
from bypath.data.survey import Survey
from bypath.data.tally import Tally, counted
from bypath.data.turns import TOKEN, TurnEncoder
from bypath.errors import CONTROL_CHARACTERS, UsageError
from bypath.files import digest_of, file_checksum, writable_cache

log = logging.getLogger("bypath")

# What became of each conversation. A cached file starts with these counts, in the place of as many ids.
FATES = ("whole", "cut", "too long", "unanswered")
PAPERWORK = re.compile(r"(readme|licen[cs]e|notice|changelog)\b", re.IGNORECASE)
SHOWN_CHARACTERS = 300  # of each part of the example that is shown


def trains_on_answers(found: Survey) -> bool:
    """Whether the data is all conversations. A README or a licence that lies beside them does not count."""
    plain = [
        source.name
        for source, characters, chats in zip(found.sources, found.characters, found.chat_characters)
        if chats < characters and (source.named or not PAPERWORK.match(source.path.name))
    ]
    if found.chats and plain:
        log.warning(
            f"{plain[0]} holds plain text, so every token of the conversations is trained on, questions too. "
            "--set conversations=true trains on their answers alone."
        )
    return found.chats and not plain


def prepare_examples(
    found: Survey, folder: Path | None, vocab_size: int, held_out_share: float, longest: int
) -> Corpus:
    """A corpus whose arrays are of TOKEN. No example has more than `longest` tokens."""
    if not found.chats:
        raise UsageError("The data holds no conversation. Give messages, or prompt and completion columns.")
    if plain := sum(found.characters) - sum(found.chat_characters):
        log.warning(f"Skipping {counted(plain, 'character')} of plain text, since this run trains on answers.")
    folder = tokenizer_for(found, folder, vocab_size, held_out_share)
    tokenizer = read_tokenizer(folder)
    separator = end_id(tokenizer, folder)
    hashes = corpus_hashes(found, tokenizer, separator)
    encoder = TurnEncoder(found.sources[0].chat_format, tokenizer, longest)
    # The files themselves count too, since a message's weight does not show in its text.
    files = [file_checksum(source.path) for source in found.sources]
    key = [
        "examples",
        LAYOUT,
        found.hashes,
        files,
        hashes["tokenizer"],
        encoder.format.template.text,
        held_out_share,
        longest,
    ]
    parts = []
    for held_out in (False, True):
        write = partial(_write, _conversations(found, held_out_share, held_out), encoder)
        parts.append(mapped(writable_cache("tokens") / f"{digest_of([key, held_out])}.examples", TOKEN, write))
    fates = [dict(zip(FATES, part["id"][: len(FATES)].tolist())) for part in parts]
    _report(fates[0], fates[1], longest)
    train, held = (part[len(FATES) :] for part in parts)
    return Corpus(train, held, folder, vocab_of(tokenizer), separator, hashes)


def bounds_of(tokens: np.ndarray) -> np.ndarray:
    """Where each example starts, and then where the last one ends."""
    return np.append(np.flatnonzero(tokens["first"]), len(tokens))


def marked(example: np.ndarray, tokenizer: Tokenizer) -> str:
    """An example's text, with what is trained on between [[ and ]]."""
    parts = []
    for trained, run in groupby(example, lambda token: token["trained"]):
        text = tokenizer.decode([int(token["id"]) for token in run], skip_special_tokens=False)
        if len(text) > SHOWN_CHARACTERS:
            text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
        parts.append(f"[[{text}]]" if trained else text)
    return CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", "".join(parts))


def _conversations(found: Survey, share: float, held_out: bool) -> Iterator[Conversation]:
    """Those that reach into the last `share` of their file are held out, so `eval --held-out` sees no trained text."""
    period, lone_files = round(1 / share), 0
    for source, characters in zip(found.sources, found.chat_characters):
        ahead = characters * (1 - share)
        for number, (conversation, size) in enumerate(_sized(source) if characters else ()):
            ahead -= size
            is_held = number > 0 and ahead < 0
            if not number and ahead < 0:  # where each file is one conversation, whole files are held out
                is_held, lone_files = lone_files % period == 1, lone_files + 1
            if is_held == held_out:
                yield conversation


def _sized(source: TextSource) -> Iterator[tuple[Conversation, int]]:
    for _, document in source.documents(Tally()):
        if isinstance(document, Conversation):
            try:
                yield document, len(source.chat_format.render(document).rstrip()) + 1
            except UsageError:  # the survey has counted it as skipped
                continue


def _write(conversations: Iterator[Conversation], encoder: TurnEncoder, path: Path) -> None:
    counts, header = Counter[str](), np.zeros(len(FATES), TOKEN)
    with path.open("wb") as file:
        file.seek(header.nbytes)
        for conversation in conversations:
            turns = encoder.encode(conversation)
            if turns.examples:
                counts["cut" if turns.is_cut else "whole"] += 1
            else:
                counts["too long" if turns.is_cut else "unanswered"] += 1
            file.writelines(example.tobytes() for example in turns.examples)
        header["id"] = [counts[fate] for fate in FATES]
        file.seek(0)
        file.write(header.tobytes())


def _report(train: dict[str, int], held_out: dict[str, int], longest: int) -> None:
    losses = {
        "cut": f"cut at a turn to fit {longest - 1:,} tokens",
        "too long": f"skipped, as the first answer ends past {longest - 1:,} tokens (see row_length)",
        "unanswered": "skipped, with no answer to learn",
    }
    lost = [f"{count:,} {text}" for fate, text in losses.items() if (count := train[fate] + held_out[fate])]
    kept = [part["whole"] + part["cut"] for part in (train, held_out)]
    line = f"{counted(kept[0], 'conversation')} to train on, and {kept[1]:,} held out"
    line += "".join(f"; {each}" for each in lost) + "."
    if not all(kept):
        raise UsageError(f"There are {line} Add conversations, or raise held_out_share or row_length with --set.")
    log.log(logging.WARNING if lost else logging.INFO, line)
