"""What earlier releases stored still opens. Never make a fixture again.

Format 1 is a run that was stopped part-way. Format 2 is a model with every part that a conversion can give it.
Format 3 is a token-routed model with every option of one. Format 4 is that model quantised, with two widths.
Format 5 has whole experts: a run that was stopped after the branch, between their own moves, and that model quantised.
Format 6 is the model of format 3 quantised again, with uneven levels beside even ones.
Format 7 has recurrent layers.
Format 8 is two models, which between them have every part of the newer families.
"""

import json
import re
import shutil

import pytest
import torch
from support import FIXTURES, close
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import bypath
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.fields import FORMAT_VERSION

STOPPED_RUNS = ["format_1", "format_3_clusters", "format_5", "state_4"]  # one for each version of the training state


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def expected(request, tmp_path, monkeypatch):
    """Runs the test in a copy of the fixture."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"format_{request.param}", tmp_path / "copy"))
    return json.loads((tmp_path / "copy" / "expected.json").read_text("utf-8"))


def test_a_stored_model_scores_as_it_did(expected):
    scores, tokenizer = torch.tensor(expected["scores"]), AutoTokenizer.from_pretrained("run")
    context, continuation = (tokenizer.encode(expected[part]) for part in ("context", "continuation"))
    close(torch.tensor(bypath.Engine("run", "f32").score(context, continuation)), scores, 1e-4)
    logits = bypath.load("run")(torch.tensor([context + continuation]), plan_tokens=len(context)).logits
    close(logits[0, len(context) - 1 : -1].log_softmax(-1)[range(len(scores)), continuation], scores, 1e-4)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("expected", [8], indirect=True)
def test_windows_and_per_layer_embeddings_score_as_they_did(expected, backend):
    scores = bypath.Engine("windows", "f32", backend=backend).score(expected["context"], expected["continuation"])
    assert scores == pytest.approx(expected["windows_scores"], abs=1e-4)


@pytest.mark.parametrize("expected", [5], indirect=True)
def test_quantised_whole_experts_score_as_they_did(expected):
    texts = expected["context"], expected["continuation"]
    assert bypath.Engine("quantised", "f32").score(*texts) == pytest.approx(expected["quantised_scores"], abs=1e-4)
    assert bypath.Engine("quantised").score(*texts) == pytest.approx(expected["quantised_scores"], abs=0.05)


@pytest.mark.parametrize("expected", [4, 6], indirect=True)
def test_a_quantised_model_runs_as_stored(expected):
    scores = bypath.Engine("run").score(expected["context"], expected["continuation"])
    assert (torch.tensor(scores) - torch.tensor(expected["scores"])).abs().mean() < 0.03


@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_a_stored_run_ends_where_an_unbroken_one_did(name, command, tmp_path, monkeypatch):
    monkeypatch.chdir(copy := shutil.copytree(FIXTURES / name, tmp_path / "copy"))
    expected = json.loads((copy / "expected.json").read_text("utf-8"))
    figures = json.loads(command("train", "--config=run/training/run.json", "--out=run", "--resume", "--json").out)
    assert 0 < figures["resumed_from_step"] < figures["steps"]
    assert figures["causal_loss"] == pytest.approx(expected["unbroken_loss"], abs=1e-3)


@pytest.mark.parametrize("name", STOPPED_RUNS[:-1])
def test_an_older_run_whose_text_was_tidied_resumes_once_its_data_is_accepted(name, command, tmp_path, monkeypatch):
    monkeypatch.chdir(copy := shutil.copytree(FIXTURES / name, tmp_path / "copy"))
    (copy / "prose.txt").write_text((copy / "prose.txt").read_text("utf-8").replace("\n", " \n", 1), "utf-8")
    (copy / "run" / "special_tokens_map.json").write_text('{"eos_token": "<|unread|>"}')
    resume = ["train", "--config=run/training/run.json", "--out=run", "--resume", "--json"]
    assert re.search("now read differently.*--accept-data", command(*resume, status=2).err)
    figures = json.loads(command(*resume, "--accept-data").out)
    assert 0 < figures["resumed_from_step"] < figures["steps"]
    assert Tokenizer.from_file("run/tokenizer.json").to_str() == read_tokenizer(FIXTURES / name / "run").to_str()
    assert json.loads(command(*resume).out)["resumed_from_step"] == figures["steps"]
