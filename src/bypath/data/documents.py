"""From a table's records to documents: plain text, or conversations in any of the usual forms."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice, takewhile
from typing import Any, NamedTuple

from bypath.checkpoint.chat import USUAL_ROLES
from bypath.checkpoint.messages import Message, standard_message
from bypath.checkpoint.reasoning import FIELDS
from bypath.data import token_ids
from bypath.data.tally import NotDataError, Tally, some
from bypath.errors import UsageError

CHAT_COLUMNS = ("messages", "conversations")
TEXT_COLUMNS, TOOL_COLUMNS = ("text", "content"), ("tools", "functions")
USUAL_COLUMNS = ("text", *CHAT_COLUMNS, "content")
PAIRS = [(ask, answer) for ask in ("instruction", "prompt") for answer in ("output", "completion", "response")]
CONTEXT_COLUMNS = ("input", "context")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
EXCHANGE = ("user", "assistant")
MESSAGE_FIELDS = ("tool_calls", "function_call", "tool_call_id", "weight", *FIELDS)  # beside a role and a content
SAMPLE_RECORDS = 64  # that show whether a table has only one column
BROKEN_CHARACTERS = re.compile("[\0\ud800-\udfff]")  # JSON can spell these

Record = tuple[str, Any]  # its place, such as "line 3", and its value


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


Document = str | Conversation


class TableEntry(NamedTuple):
    place: str
    document: Document
    expert: str | None  # its value in the column of experts


@dataclass(frozen=True)
class Columns:
    """Which columns hold a record's document."""

    named: Sequence[str] = ()
    prefer_chats: bool = False  # over a `text` column beside them
    expert: str | None = None  # the column that names each record's expert

    def forms(self) -> list[tuple[str, ...]]:
        """Each set of columns that makes a document, best first."""
        if self.named:
            return [(key(column),) for column in self.named]
        forms: list[tuple[str, ...]] = [*((column,) for column in USUAL_COLUMNS), *PAIRS, (token_ids.COLUMN,)]
        return sorted(forms, key=lambda form: self.prefer_chats and form in (("text",), ("content",)))

    def readable(self) -> list[str]:
        """Every column that may go into a document."""
        beside = () if self.named else (*CONTEXT_COLUMNS, *TOOL_COLUMNS, "system", "history")
        return [*chain(*self.forms()), *beside, *([key(self.expert)] if self.expert else [])]

    def found_in(self, keys: Collection[str]) -> bool:
        return any(all(column in keys for column in form) for form in self.forms())

    def __str__(self) -> str:
        return " or ".join(self.named) or "text, messages, prompt and completion, or instruction and output"


def key(column: str) -> str:
    return column.strip().casefold()


def documents(name: str, records: Iterator[Record], columns: Columns, tally: Tally) -> Iterator[TableEntry]:
    """Every record is either given or counted as skipped."""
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
        fields = Fields(record)
        tally.columns.update(zip(map(key, record), record))
        present = [form for form in forms if all(column in fields for column in form)]
        found = found or bool(present)
        try:
            if columns.named and len(present) != 1:
                document: Document = _joined(fields, present)
            else:
                document = _first(fields, present)
            expert = " ".join(key(_text(fields.take(key(columns.expert)))).split()) if columns.expert else ""
            broken = BROKEN_CHARACTERS.search(document if isinstance(document, str) else "".join(_strings(document)))
        except (UsageError, RecursionError) as error:
            raise UsageError(f"Cannot read {place}. {error}") from error
        if broken or BROKEN_CHARACTERS.search(expert):
            tally.skip("with a NUL or half a character", place)
        elif _is_blank(document):
            tally.skip("with no text", place)
        else:
            tally.records += 1
            unread = (name for name, value in fields.items() if name not in fields.used and value not in (None, "", []))
            tally.unread |= dict.fromkeys(tally.columns[column] for column in unread)
            for message in document.messages if isinstance(document, Conversation) else ():
                tally.message_fields |= dict.fromkeys(sorted(message.keys() - {"role", "content", *MESSAGE_FIELDS}))
                if message["role"] not in USUAL_ROLES:
                    tally.odd_roles.setdefault(message["role"], place)
            yield TableEntry(place, document, expert or None)
    if sample and not found and not columns.found_in(tally.columns):
        raise NotDataError(f"{name} has no column {columns}. Pick from {some(tally.columns.values())} with --column.")


def as_record(document: Document) -> dict[str, Any]:
    """One that gives it again."""
    if isinstance(document, token_ids.TokenIds):
        return {token_ids.COLUMN: token_ids.as_ids(document, token_ids.MOST_IDS)}
    return {"text": document} if isinstance(document, str) else document._asdict()


def check_named_columns(columns: Columns, tally: Tally) -> None:
    """Records may differ in their columns, but one that none of them has is a slip of the keyboard."""
    if missing := [
        column for column in (*columns.named, *filter(None, [columns.expert])) if key(column) not in tally.columns
    ]:
        raise UsageError(f"The data has no column {missing[0]}. Pick from {some(tally.columns.values())}.")


def _lone_column(records: list[Any]) -> list[tuple[str, ...]]:
    cells = [(key(column), value) for each in records if isinstance(each, dict) for column, value in each.items()]
    lone = len({column for column, _ in cells}) == 1 and any(isinstance(value, str | list) for _, value in cells)
    return [(cells[0][0],)] if lone else []


class Fields(dict[str, Any]):
    """A record's values, by key. It remembers which went into its document."""

    def __init__(self, record: dict[str, Any]) -> None:
        super().__init__(_by_key(record))
        self.used: set[str] = set()

    def take(self, column: str) -> Any:
        self.used.add(column)
        return self.get(column)


def _joined(fields: Fields, present: list[tuple[str, ...]]) -> str:
    """The named columns, a line each."""
    return "\n".join(_text(fields.take(column)) for (column,) in present if fields[column] not in (None, ""))


def _first(fields: Fields, present: list[tuple[str, ...]]) -> Document:
    for form in present:
        fields.used.clear()
        document = _column(fields, *form) if len(form) == 1 else _pair(fields, *form)
        if not _is_blank(document):
            return document
    return ""


def _column(fields: Fields, column: str) -> Document:
    value = fields.take(column)
    if column == token_ids.COLUMN:
        return _token_ids(value, fields)
    value = _parsed(value) if column in CHAT_COLUMNS else value if column in TEXT_COLUMNS else _parsed_chat(value)
    return _conversation(fields, [*map(_message, value)]) if isinstance(value, list) else _text(value)


def _token_ids(value: Any, fields: Fields) -> Document:
    """A CSV cell holds the list as JSON. Padding is left out."""
    try:
        ids, mask = (
            json.loads(each) if isinstance(each, str) else each for each in (value, fields.take("attention_mask"))
        )
    except ValueError as error:
        raise UsageError(f"Its {token_ids.COLUMN} are no list in JSON ({error}).") from error
    is_masked = isinstance(ids, list) and isinstance(mask, list)
    return token_ids.as_text([*compress(ids, mask)] if is_masked else ids or [], f"Its {token_ids.COLUMN}")


def _pair(fields: Fields, ask: str, answer: str) -> Document:
    asked, answered = _parsed_chat(fields.take(ask)), _parsed_chat(fields.take(answer))
    if isinstance(asked, list):  # only the completion is to be learnt
        messages = [_message(turn) | {"weight": 0} for turn in asked]
    else:
        parts = map(_text, [asked, *map(fields.take, CONTEXT_COLUMNS if ask == "instruction" else ())])
        messages = [{"role": "user", "content": "\n\n".join(filter(str.strip, parts))}]
    answers = answered if isinstance(answered, list) else [{"role": "assistant", "content": _text(answered)}]
    answers = [*map(_message, answers)]
    if _is_blank(Conversation(messages)) or _is_blank(Conversation(answers)):
        return ""
    return _conversation(fields, messages + answers)


def _conversation(fields: Fields, messages: list[Message]) -> Document:
    if _is_blank(Conversation(messages)):
        return ""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    if isinstance(system := fields.get("system"), str) and system.strip():
        if not opening:
            opening = [{"role": "system", "content": system}]
            messages = opening + messages
        if opening[0]["content"] == system:
            fields.take("system")
    return Conversation([*opening, *_history(fields), *messages[len(opening) :]], _tools(fields))


def _history(fields: Fields) -> list[Message]:
    """Alpaca's earlier exchanges, as pairs of a question and its answer, or as messages."""
    try:
        value = _parsed(fields.get("history"))
    except UsageError:  # it is about something else, and is named as a column that was not read
        return []
    if is_chat(value):
        messages = [*map(_message, value)]
    elif isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        messages = [{"role": role, "content": _text(text)} for pair in value for role, text in zip(EXCHANGE, pair)]
    else:
        return []
    fields.take("history")
    return messages


def _tools(fields: Fields) -> list[Any] | None:
    """A column of that name may be about something else, so only objects count."""
    for column in TOOL_COLUMNS:
        tools = _parsed(fields.get(column))
        tools = [*map(_parsed, tools)] if isinstance(tools, list) else [tools]
        if all(isinstance(tool, dict) for tool in tools):
            fields.take(column)
            if tools:
                return tools
    return None


def is_chat(value: Any) -> bool:
    if not value or not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return False
    roles = [key(str(fields.get("role") or fields.get("from") or "")) for fields in map(_by_key, value)]
    has_words = any(_by_key(turn).keys() & {"content", "value"} for turn in value)
    return all(roles) and has_words and not {*roles}.isdisjoint((*USUAL_ROLES, *SHAREGPT_ROLES))


def _message(turn: Any) -> Message:
    turn = _parsed(turn)
    given = _by_key(turn) if isinstance(turn, dict) else {}
    fields = {name: value for name, value in given.items() if value is not None}
    if "from" in fields and "role" not in fields:  # ShareGPT's names
        fields["role"] = fields.pop("from")
    if "value" in fields and "content" not in fields:
        fields["content"] = fields.pop("value")
    if "role" not in fields or not (len(fields) == 1 or fields.keys() & {"content", *MESSAGE_FIELDS}):
        raise UsageError(f"It holds {str(turn)[:40]} where a message with a role and a content should be.")
    role, content = key(str(fields["role"])), fields.get("content")
    if role == "function_call":  # ShareGPT's turn that is only a call. One in another notation than JSON stays text
        role = "assistant"
        if isinstance(_parsed(content), dict | list):
            content, fields["tool_calls"] = "", content
    if calls := _parsed(fields.get("tool_calls")):
        fields["tool_calls"] = [*map(_parsed, calls)] if isinstance(calls, list) else [calls]
    fields["function_call"], fields["weight"] = _parsed(fields.get("function_call")), fields.get("weight")
    parts = content if isinstance(content, list) else [content]
    is_text = all(isinstance(part, dict) and "text" in part and part.keys() <= {"type", "text"} for part in parts)
    is_result = SHAREGPT_ROLES.get(role, role) in ("tool", "function") and isinstance(content, list | dict)
    if (is_result and not is_text) or (isinstance(content, dict) and "text" not in content):
        content = json.dumps(content, ensure_ascii=False)
    content = content if isinstance(content, list | dict) else _text(content)
    if str(fields["weight"]) not in ("None", "1", "1.0", "True"):
        if str(fields["weight"]) not in ("0", "0.0", "False"):
            raise UsageError(f"A message's weight must be 0 or 1, not {str(fields['weight'])[:40]}.")
        fields["weight"] = 0
    return standard_message(fields | {"role": SHAREGPT_ROLES.get(role, role), "content": content})


def _by_key(record: dict[str, Any]) -> dict[str, Any]:
    """Of two names that differ only in case, the one with a value counts."""
    return {key(name): None for name in record} | {key(name): each for name, each in record.items() if each is not None}


def _is_blank(document: Document) -> bool:
    if isinstance(document, str):
        return not document.strip()
    return not any(each["content"].strip() or "tool_calls" in each for each in document.messages)


def _text(value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise UsageError(f"It holds {str(value)[:40]} where text should be. Pick another --column.")
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def _parsed(value: Any) -> Any:
    """A CSV or Parquet cell holds a list or an object as JSON text."""
    if not isinstance(value, str) or not re.match(r"""\s*(\[\s*[{\[\]]|\{\s*["'])""", value):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise UsageError(f"It holds {value[:40]!r}, which is not JSON ({error}).") from error


def _parsed_chat(value: Any) -> Any:
    """For a cell that is usually text, and so counts as JSON only if it starts as a list of messages does."""
    if not isinstance(value, str) or not re.match(r"""(?i)\s*\[\s*\{\s*["'](role|content|from|value)["']""", value):
        return value
    if not re.search(r"""(?i)["'](role|from)["']\s*:\s*["'](user|assistant|system|human|gpt)["']""", value):
        return value
    return _parsed(value)


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, dict | list | tuple):
        return chain.from_iterable(map(_strings, value.items() if isinstance(value, dict) else value))
    return [str(value)]
