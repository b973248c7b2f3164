"""One pass over the sources, which measures and hashes them, and tells the user what was read and what was not."""

import hashlib
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

from bypath.checkpoint.chat import USUAL_ROLES
from bypath.checkpoint.controls import unguarded
from bypath.checkpoint.sandbox import compiled_template
from bypath.data.documents import check_named_columns
from bypath.data.sources import Piece, TextSource
from bypath.data.tally import Tally, counted, some
from bypath.errors import UsageError, log

MOST_NOTES = 5


@dataclass(frozen=True)
class Survey:
    sources: Sequence[TextSource]
    characters: Sequence[int]
    text_hashes: Sequence[str]
    file_hashes: Sequence[str]  # of their bytes
    chat_characters: Sequence[int]  # those of each source that are in conversations
    incomplete_chats: Sequence[int]  # those from whose whole text the template leaves part of an answer out
    id_counts: Sequence[int]  # of the characters that stand for token ids

    @property
    def has_ids(self) -> bool:
        return any(self.id_counts)

    @property
    def chats(self) -> bool:
        return any(self.chat_characters)

    def only(self, sources: Collection[TextSource]) -> "Survey":
        wanted = {*map(id, sources)}
        kept = [id(source) in wanted for source in self.sources]
        return Survey(**{name: list(compress(values, kept)) for name, values in vars(self).items()})

    def pieces(self, held_out_share: float, held_out: bool) -> Iterator[Piece]:
        """Each source's last `held_out_share`, or all that comes before it."""
        for source, characters in zip(self.sources, self.characters):
            ahead = characters - int(characters * held_out_share)
            for text, ends_document, template, starts_document, are_ids in source.pieces():
                cut, opens_held_out = min(max(ahead, 0), len(text)), ahead >= 0
                ahead -= len(text)
                if held_out and text[cut:]:
                    yield Piece(text[cut:], ends_document, template, starts_document or opens_held_out, are_ids)
                elif not held_out and text[:cut]:
                    yield Piece(text[:cut], ends_document or ahead <= 0, template, starts_document, are_ids)


def survey(sources: Sequence[TextSource]) -> Survey:
    rows, total, not_data = [], Tally(), []
    for source in sources:
        tally, count, chat_count, digest = Tally(), 0, 0, hashlib.sha256()
        has_text, id_count = False, 0
        for text, ends_document, template, _, are_ids in source.pieces(tally):
            is_chat, has_text = template is not None, has_text or not text.isspace()
            count, chat_count = count + len(text), chat_count + is_chat * len(text)
            id_count += are_ids * len(text)
            digest.update((text if are_ids else unguarded(text)).encode() + b"\0" * (ends_document + 2 * is_chat))
        if source.named and not has_text:
            raise UsageError(f"{source.name} holds no text." + f" {tally.skipped_text()}" * bool(tally.skipped))
        if tally.not_data:
            not_data.append(tally.not_data)
        else:
            rows.append(
                (source, count, digest.hexdigest(), source.checksum(), chat_count, tally.incomplete_chats, id_count)
            )
            total.add(tally)
    if not any(count for _, count, *_ in rows):
        raise UsageError(not_data[0] if not_data else f"Every file of the data is empty. {total.skipped_text()}")
    found = Survey(*zip(*rows))
    if tables := [source for source in found.sources if source.is_table]:
        check_named_columns(tables[0].columns, total)
    _report(found, total, not_data)
    return found


def _report(found: Survey, total: Tally, not_data: list[str]) -> None:
    for message in _first_few([f"Skipping a file. {reason}" for reason in not_data]):
        log.warning(message)
    for message in _first_few(total.notes):
        log.info(message)
    if roles := total.odd_roles:
        log.warning(
            f"Some messages have an unusual role, and do not count as answers: {some(map(repr, roles))} "
            f"(first: {next(iter(roles.values()))}). The usual ones are {', '.join(USUAL_ROLES)}."
        )
    if total.unread:
        log.warning(f"These columns are not read: {some(total.unread)}.")
    if fields := _unread_fields(found, total):
        log.warning(f"The chat template does not read these fields of a message: {some(fields)}.")
    tables = sum(source.is_table for source in found.sources)
    parts = [counted(len(found.sources) - tables, "text file")] if len(found.sources) > tables else []
    parts += [f"{counted(total.records, 'record')} of {counted(tables, 'table')}"] if tables else []
    line = f"Read {' and '.join(parts)}: {sum(found.characters):,} {'token ids' if found.has_ids else 'characters'}."
    log.log(logging.WARNING if total.skipped else logging.INFO, f"{line} {total.skipped_text()}" if tables else line)


def _unread_fields(found: Survey, total: Tally) -> list[str]:
    if not total.message_fields or not found.chats:
        return []
    names = compiled_template(found.sources[0].chat_format.template.text).names
    return [name for name in total.message_fields if name not in names]


def _first_few(messages: list[str]) -> list[str]:
    more = len(messages) - MOST_NOTES
    return messages[:MOST_NOTES] + ([f"The like holds for {counted(more, 'more file')}."] if more > 0 else [])
