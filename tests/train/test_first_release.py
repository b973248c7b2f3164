"""Runs of the first release resume, whatever their data. The digests are those that 820a456 gave. Never change them."""

import json
import os
import shutil
from datetime import datetime

import pytest
from support import FIXTURES, prose, tiny_run
from tokenizer_kinds import CHATML, save_tokenizer

from bypath.errors import UsageError
from bypath.files import digest_of

LINES = prose(60).splitlines()
TURNS = {"human": "Rain? <|im_end|>", "function_call": "weather()", "observation": "Dry.", "gpt": " No. "}
CHAT = [{"role": "Developer", "content": "Be brief."}, {"role": "assistant", "content": None, "tool_calls": []}]
FILES = {
    "quoted.tsv": "id\ttext\n" + "".join(f'{at}\t"{line}\n{at}\tend"\n' for at, line in enumerate(LINES)),
    "twice.csv": "id,text\n".join(["", *(f"1,{line}\n" for line in LINES)]),
    "cell.csv": "label,body\ntext,first\n" + "".join(f"{line},b\n" for line in LINES),
    "word.txt": "ACGT" * 900 + " " + "\n".join(LINES),
    "empty.jsonl": "".join(json.dumps({"text": "", "content": line}) + "\n" for line in LINES) + '"A heron."\n',
    "bare.jsonl": "".join(json.dumps([{"role": "user", "content": line}]) + "\n" for line in LINES),
    "sharegpt.json": json.dumps([{"conversations": [{"from": a, "value": b} for a, b in TURNS.items()]}] * 20),
    "tools.json": json.dumps([{"messages": CHAT, "system": "Be kind.", "tools": [{"name": "weather"}]}] * 20),
    "venv/pyvenv.cfg": "",
    "venv/module.py": "\n".join(LINES),
}
DIGESTS = {"trained": "a4a93d67c1ec57e6", "dated": "e85d97afecb8ed78"}


def awkward_settings(folder, tokenizer):
    for name, text in FILES.items():
        (path := folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    if tokenizer == "trained":
        return {}
    (folder / "data" / "blank.txt").write_text("A start." + " " * 500_000 + "\nThe end.")  # too slow to train on
    template = "{{ strftime_now('%d %b %Y') }} {{ tools is defined }} {{ eos_token }}" + CHATML
    given = save_tokenizer("sentencepiece", folder / "tokenizer", chat_template=template)
    (given / "special_tokens_map.json").write_text('{"eos_token": "<|new_end|>"}')
    return {"tokenizer": str(given)}


def digest(run):
    corpus = run.setup.corpus
    streams = corpus.train.tolist(), corpus.held_out.tolist()
    return digest_of([*corpus.hashes.values(), *streams, run.setup.config.vocab_size])[:16]


@pytest.mark.parametrize("tokenizer", DIGESTS)
def test_awkward_data_gives_the_tokens_and_hashes_that_it_gave(tmp_path, tokenizer):
    settings = awkward_settings(tmp_path, tokenizer) | {"data_version": 1, "template_date": "2026-12-29"}
    assert digest(tiny_run(tmp_path / "data", tmp_path / "out", steps=1, **settings)) == DIGESTS[tokenizer]


def test_a_template_gets_the_day_on_which_the_run_was_begun(tmp_path, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_1", tmp_path / "copy"))
    os.utime("run/training/run.json", 2 * (datetime(2026, 3, 4, 12).timestamp(),))
    for _ in range(2):  # the first resume writes the record again
        command("train", "--config=run/training/run.json", "--out=run", "--resume")
        assert json.loads((tmp_path / "copy/run/training/run.json").read_text())["template_date"] == "2026-03-04"


def test_data_that_cannot_be_read_any_more_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text("{")
    with pytest.raises(UsageError, match="has changed since this run began"):
        tiny_run(tmp_path / "a.jsonl", tmp_path / "out", steps=1, data_version=1)
