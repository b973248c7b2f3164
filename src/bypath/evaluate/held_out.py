"""What there is to score: all of the data, or what a model was not trained on, as far as its run's record can tell."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from bypath.checkpoint.adapters.folder import EXPERTS, expert_folder, expert_folders
from bypath.checkpoint.snapshot import Snapshot
from bypath.data import experts
from bypath.data.corpus import HELD_OUT_SHARE
from bypath.data.documents import Conversation, key
from bypath.data.examples import conversations_of, held_out_numbers, plain_sources
from bypath.data.sources import HUB_CHARACTERS, Piece, find_sources, pieces_of
from bypath.data.survey import Survey, survey
from bypath.data.text import chunks_of
from bypath.errors import UsageError, log
from bypath.files import read_json
from bypath.outputs import resolved

RUN_RECORD = "training/run.json"


class EvalData(NamedTuple):
    """It can be read once for each model."""

    pieces: Callable[[], Iterable[Piece]]
    conversations: Callable[[], Iterable[Conversation]] | None  # if that is all it holds
    characters: float  # about


def whole_text(found: Survey) -> EvalData:
    def conversations() -> Iterator[Conversation]:
        return (each for source in found.sources for each, _ in conversations_of(source))

    is_chats = found.chats and not plain_sources(found)
    return EvalData(partial(found.pieces, 1.0, True), conversations if is_chats else None, sum(found.characters))


def held_out_text(folder: Snapshot, data: Sequence[str], columns: Sequence[str], expert: str | None = None) -> EvalData:
    """In a folder of experts, `expert` keeps to that one's."""
    if folder.adapter and expert_folders(folder.adapter):
        return _of_experts(folder, folder.adapter, data, columns, expert)
    return _of_run(folder, folder.adapter or folder.path, data, columns)


def _of_run(folder: Snapshot, own: Path, data: Sequence[str], columns: Sequence[str]) -> EvalData:
    """A model with no record is taken to have had the defaults."""
    if not (run := read_json(own / RUN_RECORD) if (own / RUN_RECORD).is_file() else {}) and data:
        log.warning(
            f"{own} has no record of its run, so this takes it that the usual {HELD_OUT_SHARE:.0%} was held out."
        )
    if own.parent.name == EXPERTS and (own.parents[1] / experts.RECORD).is_file() and own == folder.adapter:
        raise UsageError(
            f"Which examples were held out depends on all the experts. Name {own.parents[1]}, with --expert."
        )
    share, conversations = run.get("held_out_share", HELD_OUT_SHARE), bool(run.get("conversations"))
    characters = run.get("hub_characters") or HUB_CHARACTERS
    found = survey(find_sources(data, columns or run.get("columns", ()), folder, characters, conversations))
    _check_is_as_trained(found, run, columns)
    if not (conversations and found.chats):
        return EvalData(partial(found.pieces, share, True), None, share * sum(found.characters))
    numbers = [*map(set, held_out_numbers(found, folder, share, run["row_length"] + 1))]

    def held() -> Iterator[tuple[Conversation, str]]:
        for source, own_numbers in zip(found.sources, numbers):
            yield from (
                each for at, each in enumerate(conversations_of(source) if own_numbers else ()) if at in own_numbers
            )

    def pieces() -> Iterator[Piece]:
        template = found.sources[0].chat_format.template
        return chain.from_iterable(pieces_of(chunks_of(text), template) for _, text in held())

    return EvalData(pieces, lambda: (each for each, _ in held()), share * sum(found.chat_characters))


def _of_experts(
    folder: Snapshot, path: Path, data: Sequence[str], columns: Sequence[str], expert: str | None
) -> EvalData:
    """What each expert's own run held out."""
    if not (path / experts.RECORD).is_file():
        raise UsageError(f"{path} has no record of its run, so what it held out is not known. Leave out --held-out.")
    record = read_json(path / experts.RECORD)
    found = survey(find_sources(data, template_folder=folder, **record["reading"]))
    if list(found.file_hashes) != record["file_sha256"] or (
        columns and [*map(key, columns)] != [*map(key, record["reading"]["columns"])]
    ):
        raise UsageError(f"This is not the data that {path} was last trained on. Give that, or leave out --held-out.")
    files = experts.split(found, record["labels"])
    runs = {file: expert_folder(path, name) for name, file in files.items() if not expert or name == key(expert)}
    if not runs:
        raise UsageError(f"This data has no example for the expert {expert}. Leave out --held-out, or --expert.")
    parts = [_of_run(folder, own, [str(file)], ()) for file, own in runs.items() if (own / RUN_RECORD).is_file()]

    def conversations() -> Iterator[Conversation]:
        return chain.from_iterable(part.conversations() for part in parts if part.conversations)

    return EvalData(
        lambda: chain.from_iterable(part.pieces() for part in parts),
        conversations if all(part.conversations for part in parts) else None,
        sum(part.characters for part in parts),
    )


def _check_is_as_trained(found: Survey, run: dict[str, Any], columns: Sequence[str]) -> None:
    """Where the held-out part starts depends on all of a file, and for a hub data set on how much was streamed."""
    record = run.get("provenance", {})
    trained, accepted = record.get("file_sha256", {}), set(record.get("accepted_sha256", ()))
    by_path, digests = {resolved(name): digest for name, digest in trained.items()}, set(trained.values())
    is_a_part = not digests.isdisjoint(found.file_hashes) and list(found.file_hashes) != list(trained.values())
    if run.get("conversations") and len(trained) > 1 and is_a_part:
        raise UsageError("Which conversations were held out depends on all of the run's files. Give the same --data.")
    for source, digest in zip(found.sources, found.file_hashes):
        if source.is_from_hub and source.name not in run.get("data", ()):
            raise UsageError(
                f"This model has no record of training on {source.name}, so what it held out is not known. "
                "Score the folder of the run itself, or leave out --held-out and name another split."
            )
        has_other_columns = digest in digests and columns and [*map(key, columns)] != [*map(key, run["columns"])]
        if by_path.get(resolved(source.name), digest) != digest or digest in accepted or has_other_columns:
            raise UsageError(
                f"{source.name} or its --column has changed since training, so its last part may have been trained on. "
                "Give it as it was, or score another file without --held-out."
            )
