"""From a table's records to documents: plain text, or conversations in any of the usual forms."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from bypath.checkpoint.chat import USUAL_ROLES
from bypath.checkpoint.messages import Message, standard_message
from bypath.data.tally import NotDataError, Tally, some
from bypath.data.text import tidy
from bypath.errors import UsageError

CHAT_COLUMNS = ("messages", "conversations")
USUAL_COLUMNS = ("text", *CHAT_COLUMNS, "content")
PAIRS = [(ask, answer) for ask in ("instruction", "prompt") for answer in ("output", "completion", "response")]
CONTEXT_COLUMNS = ("input", "context")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
SAMPLE_RECORDS = 64  # that show whether a table has only one column
BROKEN_CHARACTERS = re.compile("[\0\ud800-\udfff]")  # JSON can spell these

Record = tuple[str, Any]  # its place, such as "line 3", and its value


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


Document = str | Conversation


@dataclass(frozen=True)
class Columns:
    """Which columns hold a record's document."""

    named: Sequence[str] = ()
    prefer_chats: bool = False  # over a `text` column beside them

    def forms(self) -> list[tuple[str, ...]]:
        """Each set of columns that makes a document, best first."""
        if self.named:
            return [(key(column),) for column in self.named]
        forms: list[tuple[str, ...]] = [*((column,) for column in USUAL_COLUMNS), *PAIRS]
        return sorted(forms, key=lambda form: self.prefer_chats and form in (("text",), ("content",)))

    def found_in(self, keys: Collection[str]) -> bool:
        return any(all(column in keys for column in form) for form in self.forms())

    def __str__(self) -> str:
        return " or ".join(self.named) or "text, messages, prompt and completion, or instruction and output"


def key(column: str) -> str:
    return column.strip().casefold()


def documents(name: str, records: Iterator[Record], columns: Columns, tally: Tally) -> Iterator[tuple[str, Document]]:
    """Each document, with its place. Every record is either given or counted as skipped."""
    sample = list(islice(records, SAMPLE_RECORDS))
    forms = columns.forms() + ([] if columns.named else _lone_column([value for _, value in sample]))
    found = False
    for at, record in chain(sample, records):
        place = f"{at} of {name}"
        if isinstance(record, str):
            record = {forms[0][0] if columns.named else "text": record}
        if not isinstance(record, dict):
            error = UsageError if found else NotDataError
            raise error(f"A record must be an object or a string, and {place} is {str(record)[:40]}.")
        fields = {key(column): value for column, value in record.items()}
        tally.columns.update(zip(map(key, record), record))
        present = [form for form in forms if all(column in fields for column in form)]
        found = found or bool(present)
        try:
            if columns.named and len(present) != 1:
                document: Document = _joined(fields, present)
            else:
                document = _first(fields, present)
            broken = BROKEN_CHARACTERS.search(document if isinstance(document, str) else "".join(_strings(document)))
        except (UsageError, RecursionError) as error:
            raise UsageError(f"Cannot read {place}. {error}") from error
        if broken:
            tally.skip("with a NUL or half a character", place)
        elif not document:
            tally.skip("with no text", place)
        else:
            tally.records += 1
            for message in document.messages if isinstance(document, Conversation) else ():
                if message["role"] not in USUAL_ROLES:
                    tally.odd_roles.setdefault(message["role"], place)
            yield place, document
    if sample and not found:
        raise NotDataError(f"{name} has no column {columns}. Pick from {some(tally.columns.values())} with --column.")


def check_named_columns(columns: Columns, tally: Tally) -> None:
    """Records may differ in their columns, but one that none of them has is a slip of the keyboard."""
    if missing := [column for column in columns.named if key(column) not in tally.columns]:
        raise UsageError(f"The data has no column {missing[0]}. Pick from {some(tally.columns.values())}.")


def _lone_column(records: list[Any]) -> list[tuple[str, ...]]:
    cells = [(key(column), value) for each in records if isinstance(each, dict) for column, value in each.items()]
    lone = len({column for column, _ in cells}) == 1 and any(isinstance(value, str | list) for _, value in cells)
    return [(cells[0][0],)] if lone else []


def _joined(fields: dict[str, Any], present: list[tuple[str, ...]]) -> str:
    """The named columns, a line each."""
    return "\n".join(_text(fields[column]) for (column,) in present if fields[column] is not None)


def _first(fields: dict[str, Any], present: list[tuple[str, ...]]) -> Document:
    found = (_column(fields, *form) if len(form) == 1 else _pair(fields, *form) for form in present)
    return next(filter(None, found), "")


def _column(fields: dict[str, Any], column: str) -> Document:
    value = _parsed(fields[column]) if column in CHAT_COLUMNS else fields[column]
    return _conversation(fields, [*map(_message, value)]) if isinstance(value, list) else _text(value)


def _pair(fields: dict[str, Any], ask: str, answer: str) -> Document:
    asked, answered = fields[ask], fields[answer]
    if isinstance(asked, list):  # only the completion is to be learnt
        messages = [_message(turn) | {"weight": 0} for turn in asked]
    else:
        parts = [asked, *(fields.get(column) for column in CONTEXT_COLUMNS if ask == "instruction")]
        messages = [{"role": "user", "content": "\n\n".join(filter(None, map(_text, parts)))}]
    if answered in (None, "", []) or not any(message["content"] for message in messages):
        return ""
    if isinstance(answered, list):
        return _conversation(fields, [*messages, *map(_message, answered)])
    return _conversation(fields, [*messages, {"role": "assistant", "content": _text(answered)}])


def _conversation(fields: dict[str, Any], messages: list[Message]) -> Document:
    if not any(message["content"] or "tool_calls" in message for message in messages):
        return ""
    system = fields.get("system")
    if isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": tidy(system)}, *messages]
    return Conversation(messages, _tools(fields.get("tools")))


def _tools(value: Any) -> list[Any] | None:
    """A column of that name may be about something else, so only a list of objects counts."""
    with suppress(UsageError):
        tools = _parsed(value)
        if tools and isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
            return tools
    return None


def _turn_fields(turn: Any) -> dict[str, Any]:
    fields = {key(name): value for name, value in turn.items()} if isinstance(turn, dict) else {}
    if "from" in fields and "value" in fields:  # ShareGPT's names
        fields |= {"role": fields.pop("from"), "content": fields.pop("value")}
    if "role" not in fields or not fields.keys() & {"content", "tool_calls"}:
        raise UsageError(f"It holds {str(turn)[:40]} where a message with a role and a content should be.")
    return fields


def _message(turn: Any) -> Message:
    fields = _turn_fields(turn)
    role, content = key(str(fields["role"])), fields.get("content")
    if role == "function_call":  # ShareGPT's turn that is only a call
        calls = _parsed(content)
        return standard_message({"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]})
    content = str(content) if isinstance(content, int | float) else content
    message = standard_message(fields | {"role": SHAREGPT_ROLES.get(role, role), "content": content})
    return message | {"content": tidy(message["content"])}


def _text(value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise UsageError(f"It holds {str(value)[:40]} where text should be. Pick another --column.")
    return "" if value is None else str(value).strip().replace("\r\n", "\n").replace("\r", "\n")


def _parsed(value: Any) -> Any:
    """A CSV or Parquet cell holds a list or an object as JSON text."""
    if not isinstance(value, str) or not re.match(r'\s*(\[\s*[{\]]|\{\s*")', value):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise UsageError(f"It holds {value[:40]!r}, which is not JSON ({error}).") from error


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, dict | list | tuple):
        return chain.from_iterable(map(_strings, value.items() if isinstance(value, dict) else value))
    return [str(value)]
