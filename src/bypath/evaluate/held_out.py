"""The text that a model was not trained on, as far as its run's record can tell."""

from collections.abc import Iterator, Sequence
from typing import Any

from bypath.checkpoint.snapshot import Snapshot
from bypath.data.corpus import HELD_OUT_SHARE
from bypath.data.documents import key
from bypath.data.examples import held_out_conversations
from bypath.data.sources import HUB_CHARACTERS, Piece, find_sources
from bypath.data.survey import Survey, survey
from bypath.errors import UsageError, log
from bypath.files import read_json
from bypath.outputs import resolved


def held_out_text(folder: Snapshot, data: Sequence[str], columns: Sequence[str]) -> tuple[Iterator[Piece], float]:
    """The pieces, and about how many characters they have. A model with no record is taken to have had the defaults."""
    path = folder.path / "training" / "run.json"
    if not (run := read_json(path) if path.is_file() else {}) and data:
        log.warning(
            f"{folder} has no record of its run, so this takes it that the usual {HELD_OUT_SHARE:.0%} was held out."
        )
    share, conversations = run.get("held_out_share", HELD_OUT_SHARE), bool(run.get("conversations"))
    characters = run.get("hub_characters") or HUB_CHARACTERS
    found = survey(find_sources(data, columns or run.get("columns", ()), folder, characters, conversations))
    _check_is_as_trained(found, run, columns)
    if conversations and found.chats:
        return held_out_conversations(found, folder, share, run["row_length"] + 1), share * sum(found.chat_characters)
    return found.pieces(share, held_out=True), share * sum(found.characters)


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
