"""A conversation in any of its usual forms is read whole."""

import json
import logging

import pytest
from data.test_reading import CHAT, PARTS, read, write

from bypath.errors import UsageError


@pytest.mark.parametrize(
    "record",
    [
        {"id": 1, "messages": CHAT},
        {"messages": json.dumps(CHAT), "tools": "[]"},
        {"messages": CHAT, "tools": "hammer, saw"},
        {"messages": CHAT, "tools": ["hammer"]},
        {"chat": CHAT},
        [CHAT],
        CHAT,
        {"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:])},
        {"messages": [{"Role": "User", "content": PARTS, "tool_calls": None}, CHAT[1]]},
        {"id": 1, "conversations": [{"from": "human", "value": "Hi\n\nthere"}, {"from": "gpt", "value": "Yes?"}]},
        {"prompt": "Hi\n\nthere", "completion": "Yes?"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"instruction": "Hi", "input": "there", "output": "Yes?", "prompt": "Below is an instruction."},
        {"instruction": "Hi\n\nthere", "context": None, "response": "Yes?"},
    ],
)
def test_every_form_of_chat_goes_through_the_template(tmp_path, record):
    path = write(tmp_path / "a.jsonl", json.dumps(record))
    assert read(path) == ["User: Hi\n\nthere\nAssistant: Yes?<|endoftext|>\n"]
    with pytest.raises(UsageError, match="no chat template"):
        read(path, template_folder=tmp_path)
    write(tmp_path / "chat_template.jinja", "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")
    assert read(path, template_folder=tmp_path) == ["[user]Hi\n\nthere[assistant]Yes?"]


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "rain", "arguments": '{"at": 3}'}}]},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "rain", "arguments": {"at": 3}}]},
        {"role": "assistant", "function_call": {"name": "rain", "arguments": '{"at": 3}'}},
        {"role": "assistant", "content": "", "tool_calls": '[{"name": "rain", "arguments": {"at": 3}}]'},
        {"from": "function_call", "value": '{"name": "rain", "arguments": {"at": 3}}'},
    ],
)
def test_tool_calls_are_kept(tmp_path, turn):
    (text,) = read(write(tmp_path / "a.jsonl", json.dumps({"messages": [CHAT[0], turn], "tools": [{"name": "rain"}]})))
    assert '<tools>\n{"name": "rain"}\n</tools>' in text
    assert text.endswith('<tool_call>\n{"name": "rain", "arguments": {"at": 3}}\n</tool_call><|endoftext|>\n')


def test_a_call_in_another_notation_stays_text(tmp_path):
    turns = [{"from": "human", "value": "Rain?"}, {"from": "function_call", "value": "rain(at=3)"}]
    assert read(write(tmp_path / "a.json", json.dumps(turns))) == ["User: Rain?\nAssistant: rain(at=3)<|endoftext|>\n"]


def test_a_bare_list_of_messages_is_one_conversation_unless_a_column_is_named(tmp_path):
    path = write(tmp_path / "a.json", json.dumps(CHAT))
    assert read(path) == ["User: Hi\n\nthere\nAssistant: Yes?<|endoftext|>\n"]
    assert read(path, ["content"]) == ["Hi\n\nthere", "Yes?"]


def test_all_that_a_record_says_is_written_or_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bypath"), "propagate", True)
    alpaca = {"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]], "functions": {"name": "rain"}}
    odd = {
        "messages": [{"role": "system", "content": "s"}, CHAT[0] | {"speaker": "Zoë"}],
        "system": "t",
        "rejected": "e",
    }
    first, _ = read(write(tmp_path / "a.json", json.dumps([alpaca, odd | {"tools": ["saw"], "blank": ""}])))
    assert '{"name": "rain"}' in first
    assert first.endswith("System: s\nUser: a\nAssistant: b<|endoftext|>\nUser: c\nAssistant: d<|endoftext|>\n")
    assert "columns are not read: system, rejected, tools." in caplog.text
    assert "fields of a message: speaker." in caplog.text


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ({"tool_calls": [{"name": "f", "args": {"x": 1}}]}, '"x": 1'),
        ({"role": "tool", "content": {"text": "hi", "id": 7}}, '{"text": "hi", "id": 7}'),
        ({"role": "tool", "content": [{"id": 7}]}, '[{"id": 7}]'),
    ],
)
def test_calls_and_results_are_read_whole(tmp_path, turn, expected):
    record = {"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant"} | turn], "history": "[[1]] old"}
    assert expected in read(write(tmp_path / "a.jsonl", json.dumps(record)))[0]
