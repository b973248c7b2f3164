"""Files as people save them give the text of a clean file, or a message that names the cause."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import logging
from datetime import date
from itertools import chain

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from bypath.data import text as text_module
from bypath.data.sources import find_sources
from bypath.data.survey import survey
from bypath.data.tally import Tally
from bypath.errors import UsageError

DOCUMENTS = ['Zoë said, "yes".\nThen; no.', "007", "NA"]
CSV = 'id,text\n1,"Zoë said, ""yes"".\nThen; no."\n2,007\n3,NA\n'
JSONL = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in DOCUMENTS)


def read(path, columns=(), **options):
    found, held = [], ""
    for source in survey(find_sources([str(path)], columns, **options)).sources:
        for piece in source.pieces():
            held += piece.text
            if piece.ends_document:
                found, held = [*found, held], ""
    return found


def write(path, content):
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("A.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv.gz", CSV),
        ("a.tsv", '```tsv\ntext\tid\n"Zoë said, ""yes"".\nThen; no."\t1\n007\t2\nNA\t3\n```\n'),
        ("a.csv", "Our export\n\n" + CSV.replace("text", " Text ") + "\n,\n"),
        ("a.csv", 'id;text\n1;"Zoë said, ""yes"".\nThen; no."\n2;007\n3;NA\n'),
        ("a.tsv", 'text\tid\n"Zoë said, ""yes"".\nThen; no."\t1\n007\t2\nNA\t3'),
        ("a.csv", CSV.replace("id,t", "id, t").replace("1,", "1, ").replace("2,", "2, ")),
        ("a.jsonl", JSONL),
        ("a.jsonl.gz", "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n").replace('"text"', '"TEXT"')),
        ("a.jsonl", JSONL.replace('"text"', '"content"') + '{"content": null}\n'),
        ("a.jsonl", '{"id": 0}\n' + JSONL + '{"id": "last"}\n'),
        ("a.jsonl", JSONL.replace('"id": 1, "text"', '"body"')),
        ("a.jsonl", JSONL.replace('"id": 1, "text"', '"body"').replace("body", "Body", 1)),
        ("a.json", json.dumps(DOCUMENTS, indent=2)),
        ("a.json", JSONL),
        ("a.json", json.dumps({"version": 1, "data": [{"text": text} for text in DOCUMENTS]}, indent=1)),
        ("a.jsonl", JSONL.replace("\n", "\n\ufeff")),
        ("a.jsonl", '{"id": "first"}\n' + JSONL),
        ("a.jsonl", JSONL.replace('"text"', '"text": null, "content"')),
        ("a.jsonl", JSONL + '{"text": "\\u0000"}\n{"text": "\\ud83d"}\n'),
        ("a.csv", "Exported by,Zoë\n\n" + CSV),
        ("a.csv", "Our export,\n" + CSV + "id,text\n"),
    ],
)
def test_tables(tmp_path, name, content):
    assert read(write(tmp_path / name, content)) == DOCUMENTS


def test_parquet_and_named_columns(tmp_path):
    parquet.write_table(pyarrow.table({"Body": DOCUMENTS, "title": ["a", None, "c"]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", ["body"]) == DOCUMENTS
    assert read(tmp_path / "a.parquet", ["title", "body"]) == ["a\n" + DOCUMENTS[0], "007", "c\nNA"]


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.txt.gz", "notes.unknown", "README"])
@pytest.mark.parametrize("content", ["One.\n\n  Two.\n", "\ufeffOne.\r\n\r\n  Two.\r\n", "One.\r\r  Two.\r"])
def test_a_text_file_is_one_document_with_its_lines(tmp_path, name, content):
    assert read(write(tmp_path / name, content)) == ["One.\n\n  Two.\n"]


@given(text=st.text("ab \n", max_size=60).filter(str.strip))
def test_where_pieces_are_cut_changes_nothing(tmp_path_factory, text):
    path = write(tmp_path_factory.mktemp("cut") / "a.txt", text)
    whole = read(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_module, "PIECE_CHARACTERS", 5)
        assert read(path) == whole


def test_a_folder_gives_its_text_files_in_order(tmp_path):
    for name in ("b/c.py", "a.TXT", ".git/config.txt", "picture.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write(tmp_path / name, name)
    assert read(tmp_path) == ["a.TXT", "b/c.py"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'id\ttext\n1\t"Go," she said.\n2\tno\n', ['"Go," she said.', "no"]),
        ("a.tsv", 'id\ttext\n1\t"Go\n2\tno\n3\tstop"\n', ['"Go', "no", 'stop"']),
        ("a.csv", 'text\nGo, now.\n"No, ""never""."\n', ["Go, now.", 'No, "never".']),
        ("a.csv", 'text\n"Go," she said.\nNo; never.\n', ['"Go," she said.', "No; never."]),
    ],
)
def test_tables_without_quoting(tmp_path, name, content, expected):
    assert read(write(tmp_path / name, content)) == expected


@settings(max_examples=60)
@given(
    cells=st.lists(st.text('ab,;|\t"\n', max_size=8).map(lambda text: f"<{text}>"), min_size=1, max_size=5),
    separator=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    width=st.integers(1, 3),
)
def test_whatever_csv_and_json_write_reads_alike(tmp_path_factory, cells, separator, quoting, width):
    folder, rows = tmp_path_factory.mktemp("same"), [["text", "id", "kind"], *([cell, 1, "text"] for cell in cells)]
    csv.writer(table := io.StringIO(), delimiter=separator, quoting=quoting).writerows(row[:width] for row in rows)
    expected = read(write(folder / "a.jsonl", "\n".join(json.dumps({"text": cell}) for cell in cells)))
    assert read(write(folder / "a.csv", table.getvalue())) == expected
    assert len(expected) == len(cells)


@settings(max_examples=150)
@given(
    name=st.sampled_from(["a.csv", "a.tsv", "a.json", "a.jsonl"]),
    parts=st.lists(st.sampled_from([*'{}[]":,\t\n\0 1', '"text"', '"messages"', '"role"', "text", "null"])),
)
def test_any_bytes_are_read_or_refused(tmp_path_factory, name, parts):
    with contextlib.suppress(UsageError):
        assert all(text.strip() for text in read(write(tmp_path_factory.mktemp("any") / name, "".join(parts))))


def test_every_record_is_accounted_for(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bypath"), "propagate", True)
    read(write(tmp_path / "a.jsonl", JSONL + '{"text": " "}\n\n{"id": 4}\n{"text": "\\u0000"}\n'))
    assert "Read 3 records" in caplog.text
    assert f"2 with no text (first: line 4 of {tmp_path / 'a.jsonl'}); 1 with a NUL" in caplog.text


def test_a_named_column_must_be_somewhere_in_the_data(tmp_path):
    write(tmp_path / "a.csv", "question,answer\nWhy?,Because.\n")
    with pytest.raises(UsageError, match=r"no column anwser\. Pick from question, answer"):
        read(tmp_path, ["question", "anwser"])
    write(tmp_path / "b.jsonl", '{"anwser": "So."}')
    assert read(tmp_path, ["question", "anwser"]) == ["Why?", "So."]


def test_a_folder_may_hold_things_other_than_data(tmp_path):
    others = {
        "package.json": '{"name": "x", "version": "1"}',
        "tsconfig.json": "// strict\n{}",
        "sizes.json": "[1, 2]",
        "prices.csv": "a,b\n1,2\n",
        "photo.raw": b"\xff\xd8\0",
        "node_modules/left/index.js": "theirs",
        "env/pyvenv.cfg": "",
        "env/lib/site.py": "theirs",
        "run/training/run.json": "{}",
        "run/README.md": "a card",
    }
    for name, content in (others | {"index.js": "mine"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        write(tmp_path / name, content)
    assert read(tmp_path) == ["mine"]
    with pytest.raises(UsageError, match="Line 2"):
        read(write(tmp_path / "cut.jsonl", '{"text": "a"}\n{"te').parent)


def test_a_line_past_the_limit_is_refused_and_pieces_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(text_module, "RECORD_CHARACTERS", 100)
    with pytest.raises(UsageError, match=r"Line 1 .* over 100 characters"):
        read(write(tmp_path / "a.jsonl", json.dumps("a" * 100)))
    (text,) = read(write(tmp_path / "a.txt", "a" + " " * 2**21 + "b"))
    assert text == "a" + " " * 2**21 + "b"
    assert max(len(piece) for piece, _ in text_module.cut_pieces(text_module.chunks_of(text))) < 2**18


CHAT = [{"role": "user", "content": "Hi\n\nthere"}, {"role": "assistant", "content": "Yes?"}]
PARTS = [{"type": "text", "text": "Hi\n"}, {"type": "text", "text": "there"}]


def test_text_is_left_as_it_is(tmp_path):
    text = "    x = 1  \n\t\n\u00a0e\u0301 \u2126\u2028\n\n"
    csv.writer(table := io.StringIO()).writerows([["id", "text"], [1, text], [2, "  y "]])
    assert read(write(tmp_path / "a.txt", text)) == [text]
    assert read(write(tmp_path / "a.csv", table.getvalue())) == [text, "  y "]
    assert read(write(tmp_path / "a.jsonl", json.dumps({"text": text + "\r\n"}))) == [text + "\r\n"]
    pair = write(tmp_path / "b.jsonl", json.dumps({"prompt": text, "completion": text}))
    assert read(pair) == [f"User: {text}\nAssistant: {text}<|endoftext|>\n"]


WORDS = st.text('ab \n\t"é\u00a0{', min_size=1, max_size=6).map(lambda text: text + "z")
# Parquet has one type and one place for each field, so these always stand in this order.
ARGUMENTS = st.fixed_dictionaries(
    {"at": WORDS},
    optional={"days": st.lists(st.integers(0, 9), max_size=2), "unit": st.fixed_dictionaries({"hot": st.booleans()})},
)
CALLS = st.lists(ARGUMENTS.map(lambda each: {"function": {"name": "rain", "arguments": each}}), min_size=1, max_size=2)
QUESTIONS = st.fixed_dictionaries({"role": st.sampled_from(["user", "tool"]), "content": WORDS})
ANSWERS = st.fixed_dictionaries(
    {"role": st.just("assistant")},
    optional={"content": WORDS, "tool_calls": CALLS, "reasoning": WORDS, "weight": st.integers(0, 1)},
)
TOOLS = st.lists(st.fixed_dictionaries({"name": WORDS}, optional={"parameters": ARGUMENTS}), max_size=2)
RECORDS = st.one_of(
    st.fixed_dictionaries({"text": WORDS}),
    st.fixed_dictionaries({"prompt": WORDS, "completion": WORDS}, optional={"system": WORDS}),
    st.fixed_dictionaries(
        {
            "messages": st.lists(st.tuples(QUESTIONS, ANSWERS), min_size=1, max_size=2).map(
                lambda pairs: [*chain(*pairs)]
            )
        },
        optional={"tools": TOOLS, "history": st.lists(st.lists(WORDS, min_size=2, max_size=2), max_size=1)},
    ),
)


@settings(max_examples=80)
@given(records=st.lists(RECORDS, min_size=1, max_size=4))
def test_a_record_reads_the_same_from_every_kind_of_table(tmp_path_factory, records):
    folder, columns = tmp_path_factory.mktemp("tables"), sorted({*chain(*records)})
    write(folder / "a.jsonl", "\n".join(map(json.dumps, records)))
    write(folder / "a.json", json.dumps(records, indent=1, ensure_ascii=False))
    parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), folder / "a.parquet")
    as_cell = lambda value: value if isinstance(value, str) else json.dumps(value)  # noqa: E731
    rows = [[as_cell(each.get(column, "")) for column in columns] for each in records]
    csv.writer(table := io.StringIO()).writerows([columns, *rows])
    write(folder / "a.csv", table.getvalue())
    first, *others = ([each.document for each in source.documents(Tally())] for source in find_sources([str(folder)]))
    assert len(first) == len(records) and others == [first] * 3


def test_parquets_own_types_read_as_json_would_hold_them(tmp_path):
    call = {"name": "rain", "arguments": {"on": "2026-01-31"}}
    kinds = [pyarrow.map_(pyarrow.string(), pyarrow.date32()), pyarrow.json_()]
    values = [[("on", date(2026, 1, 31))], json.dumps(call["arguments"])]
    for kind, value in zip(kinds, values):
        arguments = pyarrow.array([value], kind)
        tools = pyarrow.StructArray.from_arrays([pyarrow.array(["rain"]), arguments], ["name", "arguments"])
        parquet.write_table(pyarrow.table({"messages": [CHAT], "tools": tools}), tmp_path / "a.parquet")
        assert json.dumps(call) in read(tmp_path / "a.parquet")[0]


def test_data_that_changes_while_it_is_read_is_refused(tmp_path):
    found = survey(find_sources([str(write(tmp_path / "a.txt", "One."))]))
    write(tmp_path / "a.txt", "Another.")
    with pytest.raises(UsageError, match="changed while it was being read"):
        list(found.pieces(0.5, held_out=False))


def test_named_columns_and_a_text_column_stay_plain_text(tmp_path):
    path = write(tmp_path / "a.csv", "prompt,completion,text\nWhy?,Because.,Both.\n")
    assert read(path) == ["Both."]
    assert read(path, ["prompt", "completion"]) == ["Why?\nBecause."]
    assert read(path, prefer_chats=True) == ["User: Why?\nAssistant: Because.<|endoftext|>\n"]


def test_a_hub_data_set_is_streamed_once_and_only_as_far_as_needed(tmp_path, monkeypatch):
    import datasets

    calls, endless = [], datasets.IterableDataset.from_generator(lambda: itertools.repeat({"text": "0123456789"}))
    monkeypatch.setenv("BYPATH_CACHE", str(tmp_path))
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: calls.append((args, kwargs)) or endless)
    for _ in range(2):
        assert read("owner/web:sample:test", hub_characters=95) == ["0123456789"] * 10
    assert calls == [(("owner/web", "sample"), {"split": "test", "streaming": True})]
    write(next(tmp_path.glob("text/*/*.jsonl")), '{"text": "cut short"}\n')
    assert read("owner/web:sample:test", hub_characters=95) == ["0123456789"] * 10


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "Zoë".encode("latin-1"), "not UTF-8"),
        ("a.txt", "Zoe".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "a,b\n1,2\n", "--column"),
        ("a.csv", 'id,text\n1,"open\n', "malformed"),
        ("a.csv", "id,text\n1,a,b\n", "Line 2"),
        ("a.jsonl", '{"text": "a"}\n{oops\n', "Line 2"),
        ("a.jsonl", '{"a": 1, "b": 2}\n', "Pick from a, b"),
        ("a.jsonl", '{"text": {"a": 1}}\n', "where text should be"),
        ("a.jsonl", '{"text": ["a"]}\n', "a role and a content"),
        ("a.json", '[{"text": "a"}, {"te', "not JSON"),
        ("a.csv", "id,kind,body\n1,text,Hello\n2,image,A cat\n", "id,kind,body.*--column"),
        ("a.csv", "id,kind,body\n\n1,text,Hello\n\n2,image,A cat\n", "id,kind,body.*--column"),
        ("a.csv", "word\napple\ntext\nzebra\n", "'word'.*--column"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.tsv", 'id\ttext\n1\t"cut\nshort\n', "Line 2"),
        pytest.param("a.jsonl", '{"text": ' + "[" * 10**5 + "\n", "Line 1.*nested", id="deep"),
        pytest.param("a.jsonl", '{"text": "a", "id": ' + "9" * 10**5 + "}\n", "Line 1.*number", id="long number"),
        pytest.param("a.json", "[" * 10**5, "nested", id="deep json"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "line 1.*text parts"),
        ("a.jsonl", json.dumps({"messages": CHAT, "tools": '[{"name": "a",}]'}), "line 1.*not JSON"),
        ("a.jsonl", json.dumps([CHAT[0], CHAT[1] | {"weight": 0.5}]), "0 or 1"),
        ("a.parquet", "PAR1", "Parquet"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(write(tmp_path / name, content))


def test_an_unknown_hub_data_set_is_one_message():
    with pytest.raises(UsageError, match="did not load as a hub data set"):
        read("nobody/nothing")


def test_a_data_set_that_is_a_script_says_so_and_is_not_run(tmp_path, monkeypatch):
    import datasets

    load = datasets.load_dataset
    write(tmp_path / "old.py", "raise SystemExit")
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *args, **kwargs: load(str(tmp_path / "old.py")))
    with pytest.raises(UsageError, match=r"scripts are no longer supported.*Save its text"):
        read("owner/old")


def test_a_fence_is_text_unless_one_opened_the_table(tmp_path):
    assert read(write(tmp_path / "a.csv", "text\na\n```\nb\n")) == ["a", "```", "b"]


def test_what_stands_beside_the_records_of_a_json_file_is_named(tmp_path):
    path, tally = write(tmp_path / "a.json", json.dumps({"system": "Be kind.", "data": [{"text": "a"}]})), Tally()
    list(find_sources([str(path)], ())[0].documents(tally))
    assert list(tally.unread) == ["system"]
