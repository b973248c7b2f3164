"""A training example is the prompt as it would be served, and then the whole answer, whatever the template."""

import json
import logging
from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizer_kinds import CHATML, save_tokenizer

from bypath.checkpoint.chat import ChatTemplate
from bypath.checkpoint.messages import standard_message
from bypath.checkpoint.reasoning import opens_reasoning, split_reasoning
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.data.chat_format import ChatFormat
from bypath.data.documents import Conversation
from bypath.data.examples import bounds_of, conversations_of, held_out_numbers, marked, prepare_examples
from bypath.data.sources import find_sources
from bypath.data.survey import survey
from bypath.data.turns import TurnEncoder
from bypath.engine.encoder import Encoder

HEAD, ASK = "{% for m in messages %}<|im_start|>{{ m.role }}\n", "{% if add_generation_prompt %}<|im_start|>assistant\n"
TAIL = "<|im_end|>\n{% endfor %}"
BARE = "{{ m.content.rpartition('</think>')[2] }}"
STYLES = {
    "plain": CHATML,
    "trims, as Llama 3's": HEAD + "{{ '\\n' + m.content | trim }}" + TAIL + ASK + "{{ '\\n' }}{% endif %}",
    "only the last answer reasons, as in Qwen3": HEAD
    + "{% if loop.last and m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    + BARE + TAIL + ASK + "{% endif %}",
    "the prompt opens the reasoning, as in DeepSeek-R1": HEAD + BARE + TAIL + ASK + "<think>\n{% endif %}",
    "the system prompt moves, as in Mistral": "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'assistant' %} {{ m.content | trim }}<|im_end|>{% else %}[INST] "
    "{{ messages[0].content + '\\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]{% endif %}"
    "{% endfor %}",
    "turns are numbered": HEAD + "{{ loop.index if m.role == 'user' }}{{ m.content }}" + TAIL + ASK + "{% endif %}",
    "every text ends by asking": HEAD + "{{ m.content }}" + TAIL + "<|im_start|>assistant\n",
}  # fmt: skip
TEXTS = st.lists(st.sampled_from(["The", " ", "  ", "\n", "é", "<|im_end|>", ">"]), max_size=3).map("".join)
WORDS = st.tuples(TEXTS, TEXTS).map("miller".join)
CALL = {"function": {"name": "rain", "arguments": {"at": "Oslo"}}}
ANSWERS = st.one_of(
    st.fixed_dictionaries({"content": WORDS}, optional={"reasoning": st.just("Count."), "weight": st.just(0)}),
    WORDS.map(lambda text: {"content": f"<think>Count.</think>{text}"}),
    st.fixed_dictionaries({"content": WORDS | st.none(), "tool_calls": st.just([CALL])}),
)


@pytest.fixture(scope="module", params=["byte level", "metaspace"])
def folders(request, tmp_path_factory):
    listed = {str(900 + at): {"content": tag, "normalized": False} for at, tag in enumerate(["<think>", "</think>"])}
    options = {"eos_token": "<|im_end|>", "added_tokens_decoder": listed}
    return {
        style: save_tokenizer(request.param, tmp_path_factory.mktemp("style"), chat_template=template, **options)
        for style, template in STYLES.items()
    }


def conversation_of(*turns):
    return Conversation([standard_message(turn) for turn in turns])


def exchanges(answers):
    return [
        turn for answer in answers for turn in ({"role": "user", "content": "Who?"}, {"role": "assistant", **answer})
    ]


def prompts_and_answers(examples):
    for example in examples:
        edges = np.flatnonzero(np.diff(example["trained"], append=False)) + 1
        for start, end in edges.reshape(-1, 2):
            yield example["id"][:start].tolist(), example["id"][start:end].tolist()


@pytest.mark.parametrize("style", STYLES)
def test_an_example_is_the_served_prompt_and_the_whole_answer(folders, style):
    tokenizer, server = read_tokenizer(folders[style]), Encoder(folders[style], 10**6)
    encoder = TurnEncoder(ChatFormat(folders[style]), tokenizer, 10**6)
    usual = st.lists(st.just({"content": "The miller."}), max_size=6)

    @settings(max_examples=20)
    @given(st.lists(WORDS, max_size=1), st.tuples(usual, st.lists(ANSWERS, min_size=1, max_size=3), usual))
    def check(system, answers):
        messages = [{"role": "system", "content": text} for text in system] + exchanges(chain(*answers))
        numbers = [at for at, each in enumerate(messages) if each["role"] == "assistant" and "weight" not in each]
        found = list(prompts_and_answers(encoder.encode(conversation_of(*messages)).examples))
        assert [prompt for prompt, _ in found] == [server.chat(messages[:at]) for at in numbers]
        for (prompt, answer), message in zip(found, map(messages.__getitem__, numbers)):
            before = tokenizer.decode(prompt, False)
            reasoning, text = split_reasoning(
                tokenizer.decode(prompt + answer, False)[len(before) :], opens_reasoning(before)
            )
            inline, words = split_reasoning(message["content"] or "")
            assert (reasoning or "").strip() == (inline or message.get("reasoning", ""))
            assert (words.lstrip("\n") if inline else words) in text
            assert ('"at": "Oslo"' in text) == ("tool_calls" in message)
            assert [token == server.tokenizer.token_to_id("<|im_end|>") for token in answer].index(True) == len(
                answer
            ) - 1

    check()


def test_rendering_grows_with_the_turns_and_not_with_their_square(folders, monkeypatch):
    encoder, rendered = TurnEncoder(ChatFormat(folders["plain"]), read_tokenizer(folders["plain"]), 10**6), []
    render = ChatFormat.render
    monkeypatch.setattr(
        ChatFormat, "render", lambda *args, **kwargs: rendered.append(render(*args, **kwargs)) or rendered[-1]
    )
    sizes = []
    for turns in (20, 200):
        assert len(encoder.encode(conversation_of(*exchanges([{"content": "A heron."}] * turns))).examples) == 1
        sizes.append(sum(map(len, rendered)) - sum(sizes))
    assert sizes[1] < 12 * sizes[0]


def test_what_cannot_fit_a_row_is_not_tokenized(folders, monkeypatch):
    encoder = TurnEncoder(ChatFormat(folders["plain"]), read_tokenizer(folders["plain"]), 100)
    monkeypatch.setattr(encoder._tokenizer, "encode", lambda text: pytest.fail("tokenized"))
    turns = encoder.encode(conversation_of(*exchanges([{"content": "a " * 10_000}])))
    assert (turns.examples, turns.is_cut) == ([], True)


def prepared(folder, records, longest=200):
    (folder / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    found = survey(find_sources([str(folder / "a.jsonl")], (), folder))
    return found, prepare_examples(found, folder, 0, 0.1, longest)


def test_what_a_template_has_no_place_for_is_counted(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bypath"), "propagate", True)
    calls = "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"
    calls += "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}"
    save_tokenizer("byte level", tmp_path, chat_template=HEAD + calls + TAIL + ASK + "<think></think>{% endif %}")
    odd = [{"content": "So.", "reasoning": "Hm."}] * 20 + [{"content": "Wait.", "tool_calls": [CALL]}]
    _, corpus = prepared(tmp_path, [*(exchanges([each]) for each in odd), exchanges(odd[:2])[:3]])
    assert marked(corpus.train[: bounds_of(corpus.train)[1]], read_tokenizer(tmp_path)).endswith(
        "</think>[[So.<|im_end|>]]"
    )
    for words in ("21 with reasoning that is not", "1 with an answer that is not", "1 with messages after the last"):
        assert words in caplog.text


@pytest.mark.parametrize("place", [0, 20])
def test_conversations_that_are_skipped_take_no_part_of_the_held_out_share(tmp_path, place):
    records = [exchanges([{"content": f"Answer {number}."}]) for number in range(10, 30)]
    records.insert(place, exchanges([{"content": "Long. " * 900}]))
    found, corpus = prepared(save_tokenizer("byte level", tmp_path, chat_template=CHATML), records)
    assert (corpus.train["first"].sum(), corpus.held_out["first"].sum()) == (18, 2)
    answers = [each.messages[-1]["content"] for each, _ in conversations_of(found.sources[0])]
    held = [answers[number] for number in held_out_numbers(found, tmp_path, 0.1, 200)[0]]
    assert held == ["Answer 28.", "Answer 29."]


def test_examples_are_made_again_by_other_code(tmp_path, monkeypatch):
    records = [exchanges([{"content": "So."}])] * 20
    first = prepared(save_tokenizer("byte level", tmp_path, chat_template=CHATML), records)[1].train.filename
    assert prepared(tmp_path, records)[1].train.filename == first
    monkeypatch.setattr("bypath.data.corpus.code_digest", lambda *patterns: "another")
    assert prepared(tmp_path, records)[1].train.filename != first


@pytest.mark.parametrize(
    "message",
    [
        {"content": "a", "reasoning_content": "", "reasoning": "Count."},
        {"content": [{"type": "reasoning", "text": "Count."}, {"type": "text", "text": "a"}]},
    ],
)
def test_reasoning_is_found_wherever_it_stands(message):
    found = standard_message({"role": "assistant"} | message)
    assert (found["reasoning_content"], found["content"]) == ("Count.", "a")


def test_an_answer_whose_reasoning_never_ends_is_counted_and_not_learnt(folders):
    encoder = TurnEncoder(ChatFormat(folders["plain"]), read_tokenizer(folders["plain"]), 400)
    turns = encoder.encode(conversation_of(*exchanges([{"content": "<think>Count"}])))
    assert not turns.examples and "never ends" in next(iter(turns.losses))


def test_an_empty_result_does_not_vanish():
    template = ChatTemplate("{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}{% endfor %}", {})
    turns = [*exchanges([{"tool_calls": [CALL]}]), {"role": "tool", "content": ""}]
    assert template.render(turns).endswith("[user]<tool_response>\n\n</tool_response>")
