"""Conversations as two memory-mapped runs of examples, for training and held out."""

import json
import logging
import re
import shutil
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tokenizers import Tokenizer

from bypath.cache import derived_folder
from bypath.checkpoint.snapshot import Folder
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.data.chat_format import ChatFormat
from bypath.data.corpus import PARTS, Corpus, end_id, mapped, tokenizer_for, tokens_entry, vocab_of
from bypath.data.documents import Conversation
from bypath.data.sources import TextSource
from bypath.data.survey import Survey
from bypath.data.tally import Tally, counted
from bypath.data.turns import TOKEN, TurnEncoder
from bypath.errors import UsageError, log
from bypath.files import read_json

REPORT = "report.json"
CUT = "cut at a turn to fit {:,} tokens"
TOO_LONG = "skipped, as the first answer ends past {:,} tokens (see row_length)"
PAPERWORK = re.compile(r"(readme|licen[cs]e|notice|changelog)\b", re.IGNORECASE)
SHOWN_CHARACTERS = 300  # of each part of the example that is shown


def plain_sources(found: Survey) -> list[str]:
    """Those with more than conversations. A README or a licence that lies beside them does not count."""
    return [
        source.name
        for source, characters, chats in zip(found.sources, found.characters, found.chat_characters)
        if chats < characters and (source.named or not PAPERWORK.match(source.path.name))
    ]


def trains_on_answers(found: Survey) -> bool:
    if (plain := plain_sources(found)) and found.chats:
        log.warning(
            f"{plain[0]} holds plain text, so every token of the conversations is trained on, questions too. "
            "--set conversations=true trains on their answers alone."
        )
    return found.chats and not plain


def prepare_examples(
    found: Survey, folder: Folder | None, vocab_size: int, held_out_share: float, longest: int
) -> Corpus:
    """A corpus whose arrays are of TOKEN. No example has more than `longest` tokens."""
    if not found.chats:
        raise UsageError("The data holds no conversation. Give messages, or prompt and completion columns.")
    if plain := sum(found.characters) - sum(found.chat_characters):
        log.warning(f"Skipping {counted(plain, 'character')} of plain text, since this run trains on answers.")
    folder = tokenizer_for(found, folder, vocab_size, held_out_share)
    tokenizer = read_tokenizer(folder)
    cached = _examples(found, folder, held_out_share, longest)
    _report(read_json(cached / REPORT))
    train, held_out = (mapped(cached / part, TOKEN) for part in PARTS)
    return Corpus(train, held_out, folder, vocab_of(tokenizer), end_id(tokenizer, folder))


def held_out_numbers(found: Survey, folder: Folder, held_out_share: float, longest: int) -> list[list[int]]:
    """For each source, which of its conversations `prepare_examples` holds out."""
    return read_json(_examples(found, folder, held_out_share, longest) / REPORT)["held_out"]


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
    return "".join(parts)


def _examples(found: Survey, folder: Folder, share: float, longest: int) -> Path:
    def write(target: Path) -> None:
        encoder = TurnEncoder(ChatFormat(folder), read_tokenizer(folder), longest)
        with (target / PARTS[0]).open("w+b") as train, (target / PARTS[1]).open("wb") as held_out:
            report = _write(found, encoder, share, train, held_out)
        (target / REPORT).write_text(json.dumps(report))

    return derived_folder(tokens_entry(found, folder, "examples", share, longest), write)


def _write(found: Survey, encoder: TurnEncoder, share: float, train: BinaryIO, held_out: BinaryIO) -> dict[str, Any]:
    """Of the conversations that give an example, those that reach into the last `share` of their file are held out."""
    losses, usable, held_numbers, lone_files = Counter[str](), 0, [], 0
    for source, characters in zip(found.sources, found.chat_characters):
        numbers, starts, sizes = [], [], []
        for number, (conversation, text) in enumerate(conversations_of(source) if characters else ()):
            try:
                turns = encoder.encode(conversation)
            except UsageError as error:
                losses[f"skipped, as the chat template refuses a prompt in them ({str(error)[:200]})"] += 1
                continue
            losses.update(turns.losses)
            if turns.is_cut:
                losses[(CUT if turns.examples else TOO_LONG).format(encoder.longest - 1)] += 1
            elif not turns.examples:
                losses["skipped, with no answer to learn"] += 1
            if turns.examples:
                numbers.append(number)
                starts.append(train.tell())
                sizes.append(len(text))
                train.writelines(example.tobytes() for example in turns.examples)
        kept = max(1, bisect_right(list(accumulate(sizes)), sum(sizes) * (1 - share)))
        if len(numbers) == 1:  # where each file is one conversation, whole files are held out
            kept, lone_files = int(lone_files % round(1 / share) != 1), lone_files + 1
        if kept < len(numbers):
            train.seek(starts[kept])
            shutil.copyfileobj(train, held_out)
            train.truncate(train.seek(starts[kept]))
        usable += len(numbers)
        held_numbers.append(numbers[kept:])
    return {"usable": usable, "held_out": held_numbers, "losses": losses}


def conversations_of(source: TextSource) -> Iterator[tuple[Conversation, str]]:
    """Each with its whole text."""
    for _, document, _ in source.documents(Tally()) if source.is_table else ():
        if isinstance(document, Conversation):
            try:
                text = source.chat_format.render(document)
            except UsageError:  # the survey has counted it as skipped
                continue
            yield document, text


def _report(report: dict[str, Any]) -> None:
    held_out = sum(map(len, report["held_out"]))
    line = f"{counted(report['usable'] - held_out, 'conversation')} to train on, and {held_out:,} held out"
    line += "".join(f"; {count:,} {loss}" for loss, count in report["losses"].items()) + "."
    if not 0 < held_out < report["usable"]:
        raise UsageError(f"There are {line} Add conversations, or raise held_out_share or row_length with --set.")
    log.log(logging.WARNING if report["losses"] else logging.INFO, line)
