"""The records of a CSV or TSV file: where its header stands, what separates its cells, and whether it uses quotes."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from bypath.data.documents import Columns, Record, key
from bypath.data.tally import NotDataError, Tally, counted
from bypath.data.text import RECORD_CHARACTERS, lines_of, suffix
from bypath.errors import UsageError

HEADER_LINES = 20  # how far down a header may stand
SEPARATORS = ",\t;|"
NO_SEPARATOR = "\0"  # for a table of one column, whose commas are text


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    header_line: int
    separator: str
    is_padded: bool  # the header has spaces after its separators, and so a cell's first spaces are not its own
    is_fenced: bool

    def rows(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, and the line on which it starts."""
        lines = islice(lines_of(self.path), self.header_line, None)
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.is_padded, strict=True, quoting=quoting
        )
        line = self.header_line + 1
        try:
            for row in reader:
                if any(cell.strip() for cell in row[len(self.header) :]):
                    raise csv.Error("it has more fields than the header")
                # A table pasted from Markdown ends in a fence, whose opening was passed over as a title.
                if "".join(row).strip() not in ("", "```" * self.is_fenced):
                    yield line, row
                line = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise UsageError(f"Line {line} of {self.path} is malformed: {error}. Check its quotes.") from error

    def uses_quotes(self) -> bool:
        """Tabs rarely occur in text, so many a TSV file has no quoting, and neither has many a single column."""
        if self.separator not in ("\t", NO_SEPARATOR) or not self._has_a_row_on_each_line():
            return True
        try:
            merges_rows = sum(any("\n" in cell for cell in row) for _, row in self.rows(quoted=True))
        except UsageError:
            return False
        return not merges_rows or self.separator == NO_SEPARATOR

    def _has_a_row_on_each_line(self) -> bool:
        try:
            return all(len(row) >= len(self.header) for _, row in self.rows(quoted=False))
        except UsageError:
            return False


def table_records(path: Path, columns: Columns, tally: Tally) -> Iterator[Record]:
    csv.field_size_limit(RECORD_CHARACTERS)
    if (table := _find_table(path, columns)) is None:
        return
    keys = [*map(key, table.header)]
    if twice := [column for column in columns.readable() if keys.count(column) > 1]:
        raise UsageError(f"{path} has two columns called {twice[0]}. Rename one.")
    tally.columns.update(zip(keys, table.header))
    if table.header_line > 1:
        tally.notes.append(f"Passed over {counted(table.header_line - 1, 'line')} above the header of {path}.")
    if not (quoted := table.uses_quotes()):
        tally.notes.append(f"The quotes in {path} do not enclose its cells, so they are kept as text.")
    for line, row in table.rows(quoted):
        if row == table.header and len(row) > 1:
            tally.skip("that repeat the header", f"line {line} of {path}")
        else:
            yield f"line {line}", {column: cell or None for column, cell in zip_longest(table.header, row[: len(keys)])}


def _find_table(path: Path, columns: Columns) -> Table | None:
    """The header is the first line that names a wanted column, unless a line above it is the real one."""
    top = list(islice(lines_of(path), HEADER_LINES))
    for index, line in enumerate(top):
        for separator in "\t" + SEPARATORS if suffix(path) == ".tsv" else SEPARATORS:
            header = _cells(line, separator)
            if not columns.found_in({*map(key, header)}):
                continue
            if rival := _rival_header(top, index, len(header), separator):
                raise NotDataError(
                    f"The header of {path} seems to be {rival.strip()[:80]!r}, which has no column {columns}. "
                    f"Pick one with --column. If line {index + 1} is the header, delete the lines above it."
                )
            is_padded = line.count(f"{separator} ") >= len(header) - 1 > 0
            is_fenced = any(each.startswith("```") for each in top[:index])
            return Table(path, header, index + 1, separator if len(header) > 1 else NO_SEPARATOR, is_padded, is_fenced)
    if first := next((line.strip() for line in top if line.strip()), None):
        raise NotDataError(f"{path} has no column {columns}; it starts {first[:80]!r}. Pick one with --column.")
    return None


def _rival_header(top: list[str], index: int, width: int, separator: str) -> str | None:
    """A line above `index` that is no title: it fills the table's width, and no gap sets it apart."""
    double_spaced = index + 1 < len(top) and not top[index + 1].strip()
    rival = None
    for line in top[:index]:
        cells = _cells(line, separator)
        filled = sum(bool(cell.strip()) for cell in cells)
        if not filled and not double_spaced:
            rival = None
        elif line.startswith(("#", "```", "sep=")) and filled < max(width, 2):
            continue
        elif (len(cells) >= width and filled >= max(2, width - 1)) or (width == 1 and line.strip().isidentifier()):
            rival = rival or line
    return rival


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
