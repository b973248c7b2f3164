"""Our adapter against lm-eval's own transformers back end, and against the torch model."""

import json

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from support import ROOT, prose, run_example

import bypath
import bypath.hf  # Lets transformers open our checkpoints.
import bypath.lm_eval

PAIRS = [("A heron", " mends the river"), ("A heron", " mends"), ("", "Zoë counts"), ("Zoë ", "counts")]
PAIRS.append((prose(12), "The miller watches"))  # past the context
TASKS = ROOT / "examples" / "tasks"


def items(arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


@pytest.fixture(scope="module")
def rivals(trained_dense):
    return get_model("bypath")(str(trained_dense)), HFLM(str(trained_dense), device="cpu", dtype="float32")


@pytest.fixture
def local_data(tmp_path, monkeypatch):
    """Two items of each task, of which the model knows the first's answer and not the second's."""
    likely, odd = "The miller mends the river", "Qx jjj zzz vvv kkk qqq www"
    files = {
        "piqa/valid.jsonl": [{"goal": "Who?", "sol1": likely, "sol2": odd}] * 2,
        "piqa/valid-labels.lst": [0, 1],
        "arc/arc_easy.jsonl": [{"query": "Who?", "choices": [odd, likely, odd], "gold": gold} for gold in (1, 2)],
    }
    for name, rows in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.chdir(tmp_path)


def test_a_dense_model_scores_as_in_the_transformers_back_end(rivals):
    ours, theirs = (each.loglikelihood(items(PAIRS)) for each in rivals)
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


def test_rolling_scores_and_generation_match_too(rivals):
    ours, theirs = (each.loglikelihood_rolling(items([(prose(14),), ("Zoë",)])) for each in rivals)
    assert ours == pytest.approx(theirs, rel=1e-4)
    asked = [("The miller", {"until": [" and"], "max_gen_toks": 40}), (prose(12), {"until": ["#"], "max_gen_toks": 9})]
    ours, theirs = (each.generate_until(items(asked)) for each in rivals)
    assert ours == theirs


def test_a_plan_reads_only_the_context(trained):
    adapter, model = get_model("bypath")(str(trained)), bypath.load(trained)
    context, whole = adapter.tok_encode("Zoë"), torch.tensor([adapter.tok_encode("Zoë counts every lantern")])

    def score(plan_tokens):
        log_probs = model(whole, plan_tokens=plan_tokens).logits[0, len(context) - 1 : -1].log_softmax(-1)
        return pytest.approx(log_probs.gather(1, whole[0, len(context) :, None]).sum().item(), abs=1e-4)

    ((found, _),) = adapter.loglikelihood(items([("Zoë", " counts every lantern")]))
    assert found == score(len(context)) and found != score(whole.shape[1])


def test_the_command_scores_local_tasks(trained, local_data, command):
    tasks = f"{TASKS / 'piqa_local.yaml'},{TASKS / 'arc_easy_local.yaml'}"
    figures = json.loads(command("eval", trained, "--tasks", tasks, "--json").out)
    assert {name: each["acc"] for name, each in figures["tasks"].items()} == {"piqa_local": 0.5, "arc_easy_local": 0.5}
    assert figures["flops"] < figures["dense_flops"]
    assert "1.0000" in command("eval", trained, "--tasks", tasks, "--limit", 1).out
    assert "lm-eval stopped" in command("eval", trained, "--tasks", tasks, "--num-fewshot", 5, status=2).err


def test_a_task_that_cannot_load_gets_one_message(trained, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "piqa/valid-labels.lst" in command("eval", trained, "--tasks", TASKS / "piqa_local.yaml", status=2).err
    assert "--limit" in command("eval", trained, "--limit", 3, status=2).err


def test_the_example(trained, local_data, capsys):
    run_example("harness", trained)
    assert "|piqa_local" in capsys.readouterr().out
