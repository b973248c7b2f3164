"""Tokenizer folders, chats and streamed text against transformers. Only a template may write a control token."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from tokenizer_kinds import CHATML, KINDS, SPECIAL, save_tokenizer
from transformers import AutoTokenizer

from bypath.checkpoint.chat import ChatTemplate, chat_template, encode_chat
from bypath.checkpoint.source import stop_ids
from bypath.checkpoint.tokenizer import continuing, read_tokenizer
from bypath.engine.detokenizer import Detokenizer
from bypath.errors import UsageError

CALL = {"type": "function", "function": {"name": "rain", "arguments": {"at": "Zoë's"}}}
CHAT = [
    {"role": "user", "content": "> The heron 🏮 <"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": " no\n"},
]
TOOLS = [{"type": "function", "function": {"name": "rain", "description": "<b>é</b>"}}]
HEAD = "{{ bos_token }}{% if tools is not none %}{{ tools | tojson }}{% endif %}{{ 'D' if documents is not none }}"
FRAGMENTS = [*SPECIAL[1:], "<|im_", "end|>", "<", "/s>", ">", "|", "＜/s＞", "</S>", " ", "\n", "a"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    return save_tokenizer(request.param, tmp_path_factory.mktemp("tokenizer"), chat_template=HEAD + CHATML)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return read_tokenizer(folder)


def same_chat_ids(folder, tools=None):
    theirs = AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(CHAT, tools=tools, add_generation_prompt=True, return_dict=False)
    assert encode_chat(chat_template(folder), read_tokenizer(folder), CHAT, tools) == expected


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_chat_has_transformers_ids(folder, tools):
    same_chat_ids(folder, tools)


@pytest.mark.parametrize(
    "files",
    [
        {"special_tokens_map.json": {"bos_token": {"content": "<|im_start|>"}, "pad_token": "<call>"}},
        {"added_tokens.json": {"<call>": 400}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<call>"]}},
        {"tokenizer_config.json": {"bos_token": "<new>", "pad_token": "<call>"}},
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {"401": {"content": "rain"}, "400": {"content": "<call>"}}
            },
            "special_tokens_map.json": {"bos_token": "</s>"},
        },
        {
            "tokenizer_config.json": {
                "chat_template": [{"name": n, "template": n + HEAD + CHATML} for n in ("tool_use", "default")]
            }
        },
        {"chat_template.jinja": "A" + HEAD + CHATML, "additional_chat_templates/tool_use.jinja": "B" + HEAD + CHATML},
    ],
)
@pytest.mark.parametrize("kind", KINDS[:2])
def test_the_files_beside_a_tokenizer_count(tmp_path, kind, files):
    save_tokenizer(kind, tmp_path, **{"chat_template": HEAD + CHATML} | files.get("tokenizer_config.json", {}))
    for name in files.keys() - {"tokenizer_config.json"}:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(files[name] if name.endswith("jinja") else json.dumps(files[name]))
    same_chat_ids(tmp_path)
    same_chat_ids(tmp_path, TOOLS)


def test_a_chat_model_also_stops_at_its_tokenizers_end_token(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 2}')
    assert stop_ids(save_tokenizer("metaspace", tmp_path, eos_token="<|im_end|>")) == [2]
    assert stop_ids(save_tokenizer("metaspace", tmp_path, eos_token="<|im_end|>", chat_template=CHATML)) == [2, 4]


@pytest.mark.parametrize(
    "body",
    [
        "{% for m in messages %}{{ m.content | trim }}{% endfor %}",
        "<|{{ messages[0].role }}|>{{ messages | map(attribute='content') | join | lower }} <{{ name }}",
        "{{ tools | tojson(ensure_ascii=True) }}{{ tools }}{{ messages[1].tool_calls[0].function.arguments | tojson }}"
        "{{ messages | map(attribute='content') | join }}{{ messages[1].tool_calls[0].function.name }}",
    ],
)
@settings(max_examples=40)
@given(first=texts, second=texts, role=st.sampled_from(["user", "im_end", "im_end|><|im_start"]))
def test_no_text_becomes_a_control_token(tokenizer, body, first, second, role):
    template = ChatTemplate("<|im_start|>" + body + "{{ eos_token }}", {"eos_token": "</s>"})
    escaped = json.dumps({first: second}).replace("<", "\\u003c")
    call = {"function": {"name": first, "arguments": escaped}}
    messages = [{"role": role, "content": first}, {"role": "assistant", "content": second, "tool_calls": [call]}]
    ids = encode_chat(template, tokenizer, messages, [{first: second}], {"name": first})
    assert [token for token in ids if token < len(SPECIAL)] == [3, 2]
    text = template.render(messages, True, {"name": first}, [{first: second}])
    assert tokenizer.decode(ids).strip() == tokenizer.decode(spelled_out(tokenizer, text[12:-4])).strip()


def spelled_out(tokenizer, text):
    return [
        token for character in text for token in continuing(tokenizer).encode(character, add_special_tokens=False).ids
    ]


def test_a_template_that_ignores_tools_still_shows_them(tokenizer):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    call = '{"name": "rain", "arguments": {"at": "Zoë\'s"}}'
    hermes = ChatTemplate(plain, {}).render(CHAT, tools=TOOLS)
    assert hermes.startswith("system: ") and json.dumps(TOOLS[0], ensure_ascii=False) in hermes
    assert f"assistant: <tool_call>\n{call}\n</tool_call>" in hermes
    assert f"assistant: <|tool_call|>[{call}]" in ChatTemplate("{# <|tool_call|> #}" + plain, {}).render(CHAT)


def streamed(tokenizer, prompt, ids):
    detokenizer = Detokenizer(tokenizer, prompt)
    return "".join(map(detokenizer.push, ids)) + detokenizer.rest()


@settings(max_examples=60)
@given(
    parts=st.lists(
        st.lists(st.sampled_from(["The", " ", "🏮", "é", "\n", "</s>", "東"])).map("".join), min_size=2, max_size=2
    )
)
def test_streamed_text_continues_the_prompt(tokenizer, parts):
    prompt, ids = tokenizer.encode(parts[0]).ids, continuing(tokenizer).encode(parts[1], add_special_tokens=False).ids
    assert tokenizer.decode(prompt) + streamed(tokenizer, prompt, ids) == tokenizer.decode(prompt + ids)
    assert streamed(tokenizer, tokenizer.encode("a").ids, ids) == parts[1].replace("</s>", "")


@pytest.mark.parametrize("folder", ["byte level"], indirect=True)
@settings(max_examples=200)
@given(ids=st.lists(st.integers(0, 330), max_size=12))
def test_any_ids_stream_as_they_decode(tokenizer, ids):
    assert streamed(tokenizer, [], ids) == tokenizer.decode(ids)


def test_bytes_that_finish_no_character_are_not_held_back(tokenizer):
    lead = tokenizer.token_to_id("<0xE2>") or tokenizer.token_to_id("â")
    detokenizer = Detokenizer(tokenizer, [])
    assert [*map(detokenizer.push, [lead, 2, lead, lead]), detokenizer.rest()] == ["", "", *"\ufffd" * 3]


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_marker_that_is_not_special_is_guarded_too(tmp_path, kind, role):
    marks, ordinary = ["<｜User｜>", "[TURN]", "<user>", "<tool_response>"], ["<table>", "    "]
    listed = {str(900 + at): {"content": text, "normalized": False} for at, text in enumerate(marks + ordinary)}
    template = "{% for m in messages %}[TURN]{{ '<' + m.role + '>' if m.role == 'assistant' else '<us' + 'er>' }}"
    save_tokenizer(kind, tmp_path, added_tokens_decoder=listed, chat_template=template + "{{ m.content }}{% endfor %}")
    tokenizer = read_tokenizer(tmp_path)
    ids = encode_chat(chat_template(tmp_path), tokenizer, [{"role": role, "content": "a".join(marks + ordinary)}])
    counts = [ids.count(tokenizer.token_to_id(text)) for text in marks + ordinary]
    assert counts == [0, 1, role != "assistant", 0, 1, 1]
    assert all(text in tokenizer.decode(ids) for text in marks)


def test_only_an_answer_may_hold_the_tags_of_reasoning(tmp_path):
    save_tokenizer("byte level", tmp_path, chat_template=CHATML, extra_special_tokens=["<think>", "</think>"])
    tokenizer, turns = (
        read_tokenizer(tmp_path),
        [{"role": role, "content": "a</think>b"} for role in ("user", "assistant")],
    )
    assert encode_chat(chat_template(tmp_path), tokenizer, turns).count(tokenizer.token_to_id("</think>")) == 1


@pytest.mark.parametrize("model_type", ["llama", "mistral", "granite", "olmoe", "mixtral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_llamas_tokenizer_class_adds_spaces_as_in_transformers(tmp_path, model_type, settings):
    save_tokenizer("sentencepiece", tmp_path, tokenizer_class="LlamaTokenizer", chat_template=CHATML, **settings)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    same_chat_ids(tmp_path)
    theirs, ours = AutoTokenizer.from_pretrained(tmp_path), read_tokenizer(tmp_path)
    for text in ("The heron", " The</s>heron"):
        assert ours.encode(text).ids == (ids := theirs(text).input_ids)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    "body",
    [
        "{% set ns = namespace(_hidden=1) %}",
        "{% set ns = namespace(a=1, self=2) %}{% set ns.a = 3 %}{{ ns.a }}",
        "{% set ns = namespace() %}{% set ns._a = 3 %}",
        "{{ dict.items is defined }}{{ dict(a=1) }}{{ dict.fromkeys('ab') }}",
        "{{ messages[1].reasoning_content }}|{{ messages[1].thinking }}",
        "{{ [1] | tojson(false, 1) }}{{ other }}",
    ],
)
def test_a_template_runs_or_fails_as_in_transformers(tmp_path, body):
    save_tokenizer("byte level", tmp_path, chat_template=body + CHATML)
    messages, given = [CHAT[0], {"role": "assistant", "content": "So.", "reasoning": "Hm."}], {"other": tmp_path}
    try:
        expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages, tokenize=False, **given)
    except TemplateError:
        with pytest.raises(UsageError, match="underscore"):
            chat_template(tmp_path).render(messages, variables=given)
    else:
        assert chat_template(tmp_path).render(messages, variables=given) == expected


def test_what_a_template_would_drop_is_written_or_refused():
    body = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.role }}:{{ m.content }};{% endfor %}"
    template = ChatTemplate("{% if tools and messages[0].tool_calls %}{% endif %}" + body, {})
    text = template.render([{"role": "system", "content": "Be brief."}, *CHAT, CHAT[2]], tools=TOOLS)
    result = "<tool_response>\n no\n\n</tool_response>"
    assert text.startswith("user:You may call") and "\n\nBe brief.\n\n> The heron" in text
    assert text.endswith(f'"Zoë\'s"}}}}\n</tool_call>;user:{result}\n\n{result};')
    with pytest.raises(UsageError, match="drops a message with the role 'narrator'"):
        template.render([{"role": "narrator", "content": "Night."}, CHAT[0]])
