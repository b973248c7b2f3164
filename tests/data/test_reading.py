"""Files as people save them give the text of a clean file, or a message that names the cause."""

import gzip
import itertools
import json
import unicodedata

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from bypath.data import sources
from bypath.data.sources import find_sources
from bypath.errors import UsageError

DOCUMENTS = ['Zoë said, "yes".\nThen; no.\n', "007\n", "NA\n"]
CSV = 'id,text\n1,"Zoë said, ""yes"".\nThen; no."\n2,007\n3,NA\n'
JSONL = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in DOCUMENTS)


def read(path, columns=(), **options):
    found, held = [], ""
    for source in find_sources([str(path)], columns, **options):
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
        ("a.csv", unicodedata.normalize("NFD", CSV)),
        ("a.jsonl", JSONL),
        ("a.jsonl.gz", "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n").replace('"text"', '"TEXT"')),
        ("a.jsonl", JSONL.replace('"text"', '"content"') + '{"content": null}\n'),
        ("a.jsonl", '{"id": 0}\n' + JSONL + '{"id": "last"}\n'),
        ("a.jsonl", JSONL.replace('"id": 1, "text"', '"body"')),
        ("a.jsonl", JSONL.replace('"id": 1, "text"', '"body"').replace("body", "Body", 1)),
        ("a.json", json.dumps(DOCUMENTS, indent=2)),
    ],
)
def test_tables(tmp_path, name, content):
    assert read(write(tmp_path / name, content)) == DOCUMENTS


def test_parquet_and_named_columns(tmp_path):
    parquet.write_table(pyarrow.table({"Body": DOCUMENTS, "title": ["a", None, "c"]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", ["body"]) == DOCUMENTS
    assert read(tmp_path / "a.parquet", ["title", "body"]) == ["a\n" + DOCUMENTS[0], "007\n", "c\nNA\n"]


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.txt.gz", "notes.unknown", "README"])
@pytest.mark.parametrize("content", ["One.\n\n  Two.\n", "\ufeffOne. \r\n\r\n  Two.", "One.\r\r  Two.\r\r"])
def test_a_text_file_is_one_document_with_its_lines(tmp_path, name, content):
    assert read(write(tmp_path / name, content)) == ["One.\n\n  Two.\n"]


@given(text=st.text("ab \n", max_size=60))
def test_where_pieces_are_cut_changes_nothing(tmp_path_factory, text):
    path = write(tmp_path_factory.mktemp("cut") / "a.txt", text)
    whole = read(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "PIECE_CHARACTERS", 5)
        assert read(path) == whole


def test_a_folder_gives_its_text_files_in_order(tmp_path):
    for name in ("b/c.py", "a.TXT", ".git/config.txt", "picture.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write(tmp_path / name, name)
    assert read(tmp_path) == ["a.TXT\n", "b/c.py\n"]


@pytest.mark.parametrize(
    "record",
    [
        {"id": 1, "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]},
        {"id": 1, "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]},
    ],
)
def test_chats_go_through_the_template(tmp_path, record):
    path = write(tmp_path / "a.jsonl", json.dumps(record))
    assert read(path) == ["User: Hi\nAssistant: Yes?<|endoftext|>\n"]
    with pytest.raises(UsageError, match="no chat template"):
        read(path, template_folder=tmp_path)
    write(tmp_path / "chat_template.jinja", "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")
    assert read(path, template_folder=tmp_path) == ["[user]Hi[assistant]Yes?\n"]


def test_a_hub_data_set_is_streamed_once_and_only_as_far_as_needed(tmp_path, monkeypatch):
    import datasets

    calls, endless = [], datasets.IterableDataset.from_generator(lambda: itertools.repeat({"text": "0123456789"}))
    monkeypatch.setenv("BYPATH_CACHE", str(tmp_path))
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: calls.append((args, kwargs)) or endless)
    for _ in range(2):
        assert read("owner/web:sample:test", hub_characters=95) == ["0123456789\n"] * 10
    assert calls == [(("owner/web", "sample"), {"split": "test", "streaming": True})]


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
        ("a.json", JSONL, r"\.jsonl"),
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
