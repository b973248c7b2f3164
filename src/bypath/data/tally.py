"""The account that readers keep: what was read, and what was skipped and why."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from bypath.errors import UsageError

MOST_NAMES = 30  # column names kept for a message


class NotDataError(UsageError):
    """A file that holds no data at all. In a folder it is skipped, and where the user named it, refused."""


@dataclass
class Tally:
    records: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    examples: dict[str, str] = field(default_factory=dict)  # the first place at which each reason held
    notes: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # by key, as the file spells them
    odd_roles: dict[str, str] = field(default_factory=dict)  # the first place of each
    unread: dict[str, None] = field(default_factory=dict)  # the columns that a record filled, and its document lacks
    message_fields: dict[str, None] = field(default_factory=dict)  # those that mean nothing to Bypath itself
    incomplete_chats: int = 0
    not_data: str | None = None  # why the whole file is skipped

    def skip(self, reason: str, place: str, count: int = 1) -> None:
        self.skipped[reason] += count
        self.examples.setdefault(reason, place)

    def add(self, other: "Tally") -> None:
        self.records += other.records
        for reason, count in other.skipped.items():
            self.skip(reason, other.examples[reason], count)
        self.odd_roles = other.odd_roles | self.odd_roles
        self.notes += other.notes
        self.columns |= other.columns
        self.unread |= other.unread
        self.message_fields |= other.message_fields

    def skipped_text(self) -> str:
        reasons = [f"{count:,} {reason} (first: {self.examples[reason]})" for reason, count in self.skipped.items()]
        return f"Skipped {'; '.join(reasons)}." if reasons else "Skipped none."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Iterable[str]) -> str:
    listed = [name[:40] for name in names]
    return ", ".join(listed[:MOST_NAMES]) + (", ..." if len(listed) > MOST_NAMES else "")
