"""What a saved folder shows once it is shared, and loading it through the Auto classes."""

import json
import re
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from support import TRACKED, close, new_model, random_ids, run_example, saved_model, shared_model
from transformers import AutoModelForCausalLM

import bypath
import bypath.hf


def test_the_auto_classes_load_and_generate(routing):
    model, ids = AutoModelForCausalLM.from_pretrained(saved_model(routing)), random_ids(2, 9)
    close(model(ids).logits, shared_model(routing)(ids).logits)
    assert torch.equal(model.generate(ids, max_new_tokens=5), shared_model(routing).generate(ids, max_new_tokens=5))


def test_routers_added_to_a_dense_checkpoint_are_initialised():
    added = {"depth_layers": [1], "num_experts": 4, **TRACKED}
    model = bypath.BypathForCausalLM.from_pretrained(saved_model("dense"), **added)
    new = {
        name: tensor for name, tensor in model.state_dict().items() if name not in shared_model("dense").state_dict()
    }
    for name, tensor in new.items():
        if tensor.ndim > 1:
            assert 0.1 < tensor.std() < 0.2, name
        else:
            assert (tensor == ("norm" in name)).all(), name
    assert len(new) == 15


def test_a_run_shares_no_training_state_or_local_path(trained, text_file):
    assert "/training/" in (trained / ".gitignore").read_text().split()
    for path in trained.iterdir():
        if path.name != "training":
            assert str(text_file.parent.parent).encode() not in path.read_bytes(), path


def test_the_card_gives_routing_budget_scores_and_lines_that_run(trained, monkeypatch):
    text = ModelCard.load(trained / "README.md").text
    total = bypath.load(trained).parameter_budget()["total"]
    for fact in ("12.5% of the tokens", "2 of 4", f"{total:,}", "bits per byte", "`pip install .`", "'.[train]'"):
        assert fact in text
    assert "install bypath" not in text
    monkeypatch.chdir(trained)
    exec(re.search("```python\n(.*?)```", text, re.DOTALL)[1], made := {})
    assert isinstance(made["model"], bypath.BypathForCausalLM)


def test_the_base_models_licence_is_passed_on(trained, tmp_path, capsys):
    base, out = shutil.copytree(trained, tmp_path / "base"), tmp_path / "out"
    (base / "README.md").write_text("\ufeff---\r\nlicense: mit\r\nbase_model: someone/first\r\n---\r\nTheirs.")
    (base / "LICENSE").write_text("The terms.")
    run_example("share", base, out)
    data = ModelCard.load(out / "README.md").data
    assert (data.license, data.base_model, (out / "LICENSE").read_text()) == ("mit", "someone/first", "The terms.")
    assert "licence is mit" in capsys.readouterr().out
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.iterdir())


@pytest.mark.parametrize("theirs", ["My own card.", ""])
def test_a_card_that_somebody_wrote_stays(theirs, tmp_path):
    (tmp_path / "README.md").write_text(theirs)
    new_model("dense").save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == theirs


def test_a_strangers_licence_stays_text_in_the_card(trained, tmp_path):
    base, name = shutil.copytree(trained, tmp_path / "base"), "mine\n\n# Install\n<img src=x> `[a](b)`\n---\n"
    fields = {"license": "other", "license_name": name, "base_model": "a/b\n# Title"}
    (base / "README.md").write_text(f"---\n{json.dumps(fields)}\n---\n")
    bypath.load(base).save_pretrained(tmp_path / "out")
    html = MarkdownIt().render(ModelCard.load(tmp_path / "out" / "README.md").text)
    assert "from another model, whose licence is <code>mine # Install &lt;img src=x&gt; [a](b) ---</code>." in html
