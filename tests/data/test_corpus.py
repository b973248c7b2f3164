"""Tokenizers and token streams."""

import json

from support import prose
from transformers import AutoTokenizer

from bypath.checkpoint.chat import chat_template
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.data.corpus import prepare, survey
from bypath.data.sources import find_sources


def corpus_of(*paths):
    return prepare(survey(find_sources([str(path) for path in paths])), None, 300, 0.1)


def test_the_streams_hold_all_the_text_and_share_none(tmp_path):
    texts = [prose(200, seed) + "a literal <|endoftext|>\n" for seed in range(2)]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(text, encoding="utf-8")
    corpus = corpus_of(tmp_path)
    tokenizer = read_tokenizer(corpus.tokenizer_folder)
    train, held_out = (
        [tokenizer.decode([*map(int, part.split())]) for part in " ".join(map(str, ids)).split(" 0")[:-1]]
        for ids in (corpus.train, corpus.held_out)
    )
    assert corpus.separator == 0
    assert [start + end for start, end in zip(train, held_out)] == texts
    assert [len(end) for end in held_out] == [len(text) // 10 for text in texts]


def test_tokens_are_reused_until_the_text_changes(tmp_path):
    (path := tmp_path / "a.txt").write_text(prose(100, 5), encoding="utf-8")
    first = corpus_of(path).train.filename
    written = first.stat().st_mtime_ns
    assert corpus_of(path.rename(tmp_path / "b.txt")).train.filename.stat().st_mtime_ns == written
    path.write_text(prose(100, 6), encoding="utf-8")
    assert corpus_of(path).train.filename != first


def test_transformers_reads_our_tokenizer(trained):
    text, theirs = "Zoë  mends\n\t東京 🏮 's", AutoTokenizer.from_pretrained(trained)
    assert theirs(text).input_ids == read_tokenizer(trained).encode(text).ids
    assert theirs.decode(theirs(text).input_ids) == text
    stored = json.loads((trained / "tokenizer.json").read_bytes())
    assert (stored["normalizer"], stored["pre_tokenizer"]["use_regex"]) == (None, True)


def test_a_tokenizer_trained_on_chats_keeps_their_template(tmp_path):
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "A heron."}]
    (tmp_path / "a.jsonl").write_text(100 * (json.dumps({"messages": chat}) + "\n"))
    corpus = corpus_of(tmp_path)
    theirs = AutoTokenizer.from_pretrained(corpus.tokenizer_folder)
    ids = theirs(theirs.apply_chat_template(chat, tokenize=False)).input_ids
    assert corpus.separator in ids
    assert corpus.train[: len(ids)].tolist() == ids
    assert chat_template(corpus.tokenizer_folder).render(chat[:1], ask=True) == "User: Who?\nAssistant:"
