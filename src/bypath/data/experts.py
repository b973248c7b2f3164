"""The data of a run with several adapters, as a file for each: by a column of a table, or by any other labels."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from bypath.cache import derived_folder
from bypath.checkpoint.messages import opening_of
from bypath.data.corpus import tokens_entry
from bypath.data.documents import Conversation, Document, as_record
from bypath.data.survey import Survey
from bypath.data.tally import Tally, counted
from bypath.errors import UsageError, log
from bypath.files import digest_of

RECORD = "training/experts.json"
MOST_EXPERTS, MOST_NAME_BYTES = 200, 64
PASSAGE = re.compile(r".{1,2000}\S{0,200}", re.DOTALL)  # a text file may be a whole corpus, so it is cut into these

Labels = Sequence[str | None]  # one for each document; None leaves it out


def all_documents(found: Survey) -> Iterator[tuple[Document, str | None]]:
    """Each with its value in the column of experts."""
    for source in found.sources:
        if source.is_table:
            yield from ((each.document, each.expert) for each in source.documents(Tally()))
        else:
            yield from ((passage, None) for piece in source.pieces() for passage in PASSAGE.findall(piece.text))


def opening(document: Document) -> str:
    """What the plan reads of it."""
    return opening_of(document.messages) if isinstance(document, Conversation) else document


def column_labels(found: Survey, column: str) -> Labels:
    labels = [expert for _, expert in all_documents(found)]
    sizes = Counter(filter(None, labels))
    if not sizes:
        raise UsageError(f"No record has a value in the column {column}. Give tables, and name one of their columns.")
    if len(sizes) > MOST_EXPERTS or max(len(name.encode()) for name in sizes) > MOST_NAME_BYTES:
        raise UsageError(
            f"The column {column} holds {counted(len(sizes), 'value')}, such as {max(sizes, key=len)[:80]!r}. "
            f"It may name up to {MOST_EXPERTS} experts, in up to {MOST_NAME_BYTES} bytes each."
        )
    if blank := labels.count(None):
        log.warning(f"Skipping {counted(blank, 'document')} with no {column}.")
    return labels


def split(found: Survey, labels: Labels) -> dict[str, Path]:
    """By expert, a file of its documents in the cache."""
    files = {name: f"{number}.jsonl" for number, name in enumerate(sorted({*filter(None, labels)}))}

    def write(target: Path) -> None:
        with ExitStack() as stack:
            opened = {
                name: stack.enter_context((target / file).open("w", encoding="utf-8")) for name, file in files.items()
            }
            for (document, _), label in zip(all_documents(found), labels, strict=True):
                if label:
                    opened[label].write(json.dumps(as_record(document), default=str) + "\n")

    folder = derived_folder(tokens_entry(found, None, "experts", digest_of(labels)), write)
    return {name: folder / file for name, file in files.items()}
