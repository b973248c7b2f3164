"""Data version 1: text and tokens exactly as the first release made them, so that its runs resume.

A run is checked against a hash of its text, and today's readers give other text for odd files. Never mend this one.
"""

import csv
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bypath.checkpoint.chat import compiled_template
from bypath.checkpoint.tokenizer import template_texts
from bypath.data import text
from bypath.data.bpe import write_tokenizer
from bypath.data.chat_format import END_OF_TEXT
from bypath.data.corpus import Corpus, batched, sample, token_streams
from bypath.data.documents import Columns, key
from bypath.data.hub import hub_rows
from bypath.data.records import READERS
from bypath.data.sources import Piece, TextSource, is_known, standard_library
from bypath.data.survey import Survey
from bypath.data.tally import Tally
from bypath.errors import UsageError
from bypath.files import derived_file, digest_of, read_json, writable_cache

USUAL_COLUMNS = ("text", "messages", "conversations", "content")
SPEAKERS = {"human": "user", "gpt": "assistant"}
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n{% endfor %}"
)

Turns = list[dict[str, str]]


@dataclass(frozen=True)
class FirstSource(TextSource):
    render: Callable[[Turns], str] = str

    def pieces(self, tally: object = None) -> Iterator[Piece]:
        if not self.is_table:
            with text.open_text(self.path) as file:
                yield from _pieces(iter(lambda: file.read(text.PIECE_CHARACTERS), ""), False)
            return
        for document in _documents(_records(self.path, self.columns.named), self.columns.named):
            is_chat = isinstance(document, list)
            yield from _pieces(text.chunks_of(self.render(document) if is_chat else document), is_chat)


def prepare_as_first_release(
    data: Sequence[str],
    columns: Sequence[str],
    hub_characters: int,
    folder: Path | None,
    vocab_size: int,
    held_out_share: float,
    day: date,
) -> tuple[Survey, Corpus]:
    """`folder` holds the tokenizer, or is None for one that is yet to be trained. `day` is for a template's date."""
    special = _special_tokens(folder) if folder else {"eos_token": END_OF_TEXT}
    template = template_texts(folder).get("default", "") if folder else PLAIN_TEMPLATE
    variables = {"add_generation_prompt": False, "strftime_now": datetime(day.year, day.month, day.day).strftime}

    def render(turns: Turns) -> str:
        return compiled_template(template)[0].render(variables | special | {"messages": turns})

    try:
        files = [each for name in data for each in _files(name, columns, hub_characters)]
        files = files if data else [(str(path), path, ()) for path in standard_library()]
        found = _survey([FirstSource(name, path, Columns(wanted), render=render) for name, path, wanted in files])
    except Exception as error:  # the first release read all of this without one
        raise UsageError(f"The data has changed since this run began, and cannot be read ({error}).") from error
    if folder is None:
        folder = writable_cache("tokens") / digest_of([1, found.hashes, held_out_share, vocab_size, "whole words"])
        write_tokenizer(sample(found, held_out_share), vocab_size, found.chats, folder, whole_words=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    separator = tokenizer.token_to_id(special.get("eos_token", ""))
    return found, token_streams(found, held_out_share, folder, tokenizer, separator, partial(_encode, tokenizer), 1)


def _special_tokens(folder: Path) -> dict[str, str]:
    path = folder / "tokenizer_config.json"
    named = {name: value for name, value in read_json(path).items() if name.endswith("_token")} if path.exists() else {}
    spelt = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: value for name, value in spelt.items() if isinstance(value, str)}


def _encode(tokenizer: Tokenizer, pieces: Iterable[Piece], separator: int | None) -> Iterator[list[int]]:
    for is_chat, alike in groupby(pieces, lambda piece: piece.is_chat):
        tokenizer.encode_special_tokens = not is_chat
        for batch in batched(alike):
            encodings = tokenizer.encode_batch_fast([piece.text for piece in batch], add_special_tokens=False)
            for piece, encoding in zip(batch, encodings):
                yield [*encoding.ids, separator] if piece.ends_document and separator is not None else encoding.ids


def _survey(sources: list[FirstSource]) -> Survey:
    rows = []
    for source in sources:
        count, chat_count, digest = 0, 0, hashlib.sha256()
        for piece, ends_document, is_chat, _ in source.pieces():
            count, chat_count = count + len(piece), chat_count + is_chat * len(piece)
            digest.update(piece.encode() + b"\0" * (ends_document + 2 * is_chat))
        rows.append((source, count, digest.hexdigest(), chat_count))
    return Survey(*zip(*rows))


def _files(name: str, columns: Sequence[str], hub_characters: int) -> list[tuple[str, Path, Sequence[str]]]:
    """Each with its name and its wanted columns."""
    path = Path(name).expanduser()
    if path.is_dir():
        visible = (each for each in path.rglob("*") if not any(p[0] == "." for p in each.relative_to(path).parts))
        return [(str(file), file, columns) for file in sorted(visible) if file.is_file() and is_known(file)]
    if path.exists() or path.parent.exists() or is_known(path):
        return [(str(path), path, columns)]
    cached = writable_cache("text") / f"{digest_of([name, columns, hub_characters])}.jsonl"
    if not cached.is_file():
        derived_file(cached, partial(_stream, name, columns, hub_characters))
    return [(name, cached, ())]


def _stream(name: str, columns: Sequence[str], characters: int, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for document in _documents(hub_rows(name), columns):
            file.write(json.dumps({"text": document}) + "\n")
            characters -= len(str(document))
            if characters <= 0:
                break


def _pieces(chunks: Iterable[str], is_chat: bool) -> Iterator[Piece]:
    return (Piece(piece, is_last, is_chat) for piece, is_last in text.tidy_pieces(chunks, longest_blank=math.inf))


def _documents(records: Iterable[Any], columns: Sequence[str]) -> Iterator[Any]:
    wanted, seen = [*map(key, columns or USUAL_COLUMNS)], set[str]()
    for record in records:
        record = {wanted[0]: record} if isinstance(record, str) else record
        fields = {key(column): value for column, value in record.items()}
        values = [fields[column] for column in wanted if column in fields]
        seen |= fields.keys()
        if not columns:
            values = values[:1] or [each for each in record.values() if len(seen) == 1 and isinstance(each, str | list)]
        if len(values) == 1 and isinstance(values[0], list):
            yield [*map(_message, values[0])] or ""
        else:
            yield "\n".join(_text(value) for value in values if value is not None)


def _text(value: Any) -> str:
    return str(value).strip().replace("\r\n", "\n").replace("\r", "\n")


def _message(turn: dict[str, Any]) -> dict[str, str]:
    fields = {key(name): value for name, value in turn.items()}
    role, content = ("role", "content") if fields.keys() >= {"role", "content"} else ("from", "value")
    speaker = key(str(fields[role]))
    return {"role": SPEAKERS.get(speaker, speaker), "content": _text(fields[content] or "")}


def _records(path: Path, columns: Sequence[str]) -> Iterator[Any]:
    kind = text.suffix(path)
    if kind == ".parquet":
        yield from (record for _, record in READERS[kind](path, Columns(), Tally()))
        return
    with text.open_text(path) as file:
        if kind in (".csv", ".tsv"):
            yield from _table(file, "\t,\t;|" if kind == ".tsv" else ",\t;|", {*map(key, columns or USUAL_COLUMNS)})
            return
        for value in [json.load(file)] if kind == ".json" else map(json.loads, filter(str.strip, file)):
            yield from value if isinstance(value, list) else [value]


def _table(lines: Iterator[str], separators: str, wanted: set[str]) -> Iterator[dict[str, str]]:
    csv.field_size_limit(2**31 - 1)
    for line in islice(lines, 20):
        for separator in separators:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if not wanted.isdisjoint(map(key, header)):
                rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
                yield from (dict(zip(header, row)) for row in rows if "".join(row).strip() not in ("", "```"))
                return
