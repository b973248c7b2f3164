"""What lm-eval hands the adapter besides its items."""

import shutil
from types import SimpleNamespace

from support import edit_json

from bypath.evaluate.adapter import BypathLM


def test_an_answers_prefix_keeps_its_white_space(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    template = "{% for each in messages %}<{{ each.role }}>{{ each.content }}</>{% endfor %}"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "\nIt is:\n"}]
    assert BypathLM(str(folder), threads=1).apply_chat_template(chat, False) == "<user>Who?</><assistant>\nIt is:\n"


def test_settings_that_change_nothing_are_taken(trained):
    model = BypathLM(str(trained), threads=1, device="cuda:0", trust_remote_code=True)
    items = [
        SimpleNamespace(args=("The", {"until": ["."], "max_gen_toks": 9, **each})) for each in ({}, {"num_beams": 1})
    ]
    plain, one_beam = model.generate_until(items, disable_tqdm=True)
    assert plain == one_beam != ""
