"""Instruction tuning: what is trained on, how it is packed, and what comes out."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY_RUN, close, new_model, tiny_flags, tiny_run
from tokenizer_kinds import CHATML, KINDS, save_tokenizer
from transformers import AutoTokenizer

import bypath
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.data.chat_format import ChatFormat
from bypath.data.documents import Conversation
from bypath.data.examples import marked
from bypath.data.turns import TOKEN, TurnEncoder
from bypath.model.losses import IGNORED
from bypath.train.conversations import PackedRows, overfitting_warning, pack

CALL = {"type": "function", "function": {"name": "rain", "arguments": {"at": "東京"}}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "no"},
    {"role": "assistant", "content": "No rain 🏮"},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "The heron is."},
]
ANSWERS = {"Who waits?": "A heron.", "Who counts?": "The miller.", "What burns?": "Every lantern."}


def encode(folder, messages, longest=1000):
    return TurnEncoder(ChatFormat(folder), read_tokenizer(folder), longest).encode(Conversation(messages))


def shown(folder, messages):
    return [marked(example, read_tokenizer(folder)) for example in encode(folder, messages).examples]


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    path = tmp_path_factory.mktemp("questions") / "a.jsonl"
    pairs = random.Random(0).choices(list(ANSWERS.items()), k=300)
    path.write_text("".join(json.dumps({"prompt": ask, "completion": answer}) + "\n" for ask, answer in pairs))
    return path


@pytest.mark.parametrize("kind", KINDS[:3])
def test_the_mask_is_transformers_assistant_mask(tmp_path, kind):
    theirs = AutoTokenizer.from_pretrained(save_tokenizer(kind, tmp_path, chat_template=CHATML))
    expected = theirs.apply_chat_template(CHAT, return_assistant_tokens_mask=True)
    (example,) = encode(tmp_path, CHAT).examples
    assert theirs.decode(expected["input_ids"][len(example) :]).strip() == ""  # nothing follows the end token
    assert example["id"].tolist() == expected["input_ids"][: len(example)]
    assert example["trained"].tolist() == expected["assistant_masks"][: len(example)]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, ["User: a\nAssistant:[[ b</s>]]\nUser: c\nAssistant:[[ d</s>]]"]),
        # Two end tokens after the last turn, as in Phi-3.
        ("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}{{ eos_token if not add_generation_prompt }}",
         ["a<|im_end|>[[b<|im_end|>]]c<|im_end|>[[d<|im_end|>]]"]),
        # Only the last answer thinks, as in Qwen3.
        ("{% for m in messages %}{{ '~' if loop.last and m.role == 'assistant' }}{{ m.content }}</s>{% endfor %}",
         ["a</s>[[~b</s>]]", "a</s>b</s>c</s>[[~d</s>]]"]),
        ("{% for m in messages %}{{ m.content }} {% endfor %}", ["a [[b</s>]]", "a b c [[d</s>]]"]),
    ],
)  # fmt: skip
def test_each_answer_is_trained_as_it_will_be_asked_for(tmp_path, template, expected):
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd")]
    assert shown(save_tokenizer("byte level", tmp_path, chat_template=template), messages) == expected


def test_a_long_conversation_is_cut_at_a_turn(tmp_path):
    save_tokenizer("byte level", tmp_path, chat_template=CHATML)
    whole, shorter = encode(tmp_path, CHAT), encode(tmp_path, CHAT[:5])
    cut = encode(tmp_path, CHAT, longest=len(whole.examples[0]) - 1)
    assert (whole.is_cut, cut.is_cut) == (False, True)
    assert cut.examples[0].tolist() == shorter.examples[0].tolist()
    assert shown(tmp_path, [CHAT[1], CHAT[4] | {"weight": 0}, *CHAT[5:]])[0].count("[[") == 1


@given(lengths=st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_packing_keeps_every_example_and_no_two_rows_would_fit_one(lengths):
    rows = pack(np.array(lengths), 20)
    sizes = sorted(sum(lengths[number] for number in row) for row in rows)
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    assert sizes[-1] <= 20
    assert len(sizes) == 1 or sizes[0] + sizes[1] > 20


def test_packed_conversations_score_as_each_does_alone(routing):
    model, examples = new_model(routing), []
    for seed, (prompt, length) in enumerate([(3, 9), (8, 15), (1, 4), (6, 20), (7, 8)]):
        examples.append(example := np.zeros(length, TOKEN))
        example["id"] = np.random.default_rng(seed).integers(80, size=length)
        example["first"][0], example["trained"][prompt:] = True, True
    rows = PackedRows(np.concatenate(examples), 32)
    batch = rows.batch(range(len(rows)))
    alone = []
    for example in examples:
        ids, prompt = torch.tensor(example["id"].astype(int)), int(example["trained"].argmax())
        logits = model(ids[None], plan_tokens=prompt).logits[0]
        alone.append(torch.nn.functional.cross_entropy(logits[prompt - 1 : -1], ids[prompt:], reduction="none"))
    assert (len(rows), (batch.targets != IGNORED).sum()) == (2, len(torch.cat(alone)))
    close(model(**batch.model_inputs(model.config)).cross_entropy, torch.cat(alone).mean())


def test_a_base_model_learns_to_answer_and_to_stop(command, trained_dense, questions, tmp_path):
    data = shutil.copytree(questions.parent, tmp_path / "data")
    (data / "README.md").write_text("About these questions.")
    odd = [{"prompt": "Why? " * 200, "completion": "So."}, {"messages": [{"role": "user", "content": "Hm."}]}]
    (data / "b.json").write_text(json.dumps([*odd, {"prompt": "a", "completion": "b"}]))
    out, rate = tmp_path / "out", "--set=learning_rate=0.01"
    said = command("train", f"--from={trained_dense}", f"--data={data}", f"--out={out}", rate, "--device=cpu").err
    for fact in (
        "Assistant:[[ ",
        "<|endoftext|>]]",
        "1 skipped, as the first answer ends past 128",
        "1 skipped, with no",
    ):
        assert fact in said
    assert json.loads((out / "training" / "run.json").read_text())["epochs"] == 2

    engine, theirs = bypath.Engine(out, "f32", 1), AutoTokenizer.from_pretrained(out)
    for ask, answer in ANSWERS.items():
        messages = [{"role": "user", "content": ask}]
        prompt = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert engine.chat_prompt(messages) == prompt
        done = engine.generate([prompt], 20)[0]
        assert (done.text.strip(), done.finish_reason) == (answer, "stop")


def test_a_tuned_model_stops_at_its_templates_end_token(command, questions, tmp_path):
    new_model("dense", vocab_size=320, eos_token_id=2).save_pretrained(tmp_path / "base")
    base = save_tokenizer("byte level", tmp_path / "base", chat_template=CHATML)
    command("train", f"--from={base}", f"--data={questions}", f"--out={tmp_path / 'out'}", "--steps=1", "--device=cpu")
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"] == [2, 4]


def test_plain_text_beside_conversations_keeps_the_stream(command, questions, text_file, tmp_path):
    said = command("train", *tiny_flags(questions), f"--data={text_file}", f"--out={tmp_path}", "--steps=1").err
    assert "questions too" in said and "[[" not in said


def test_a_routed_run_resumes_with_the_same_batches(questions, tmp_path):
    first = tiny_run(questions, tmp_path, steps=3)
    first.train()
    again = tiny_run(questions, tmp_path, resume=True, steps=5)
    assert again.settings.conversations and again.train()["resumed_from_step"] == 3
    assert torch.equal(first.setup.batches.at(4).inputs, again.setup.batches.at(4).inputs)
    assert first.setup.batches.at(4).inputs.shape == (TINY_RUN["batch_rows"], TINY_RUN["row_length"])


def test_a_rising_held_out_loss_is_warned_of_once():
    losses = dict(enumerate([2.0, 1.5, 1.51, 1.6, 1.7]))
    warned = [overfitting_warning(dict(list(losses.items())[:count])) for count in range(1, 6)]
    assert [len(each) for each in warned] == [0, 0, 0, 1, 0]
    assert "from 1.500 at step 1 to 1.600" in warned[3][0]
