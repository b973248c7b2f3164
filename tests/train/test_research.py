"""For research: a run's metrics, token ids as data, twins of a trained model, and a corpus's routes."""

import json

import numpy as np
import pytest
import torch
from families import new_family
from stock_models import MOES, STOCK, save_stock
from support import close, new_model, prose, random_ids, tiny_run
from transformers import AutoModelForCausalLM

from bypath.checkpoint.tokenizer import copy_tokenizer, read_tokenizer
from bypath.errors import UsageError
from bypath.evaluate.verdict import summarise
from bypath.train.loop import Run
from bypath.train.settings import Settings
from bypath.train.twins import twin_settings

FROM = {
    "row_length": 64,
    "batch_rows": 2,
    "validations": 1,
    "validation_rows": 2,
    "device": "cpu",
    "precision": "float32",
}


def rows_of(folder):
    return [*map(json.loads, (folder / "training" / "metrics.jsonl").read_text().splitlines())]


def test_the_metrics_have_the_routers_the_rates_the_gradient_and_step_0(trained):
    rows = rows_of(trained)
    assert rows[0]["step"] == 0 and rows[0]["causal_loss"] > rows[-1]["causal_loss"]
    steps = [row for row in rows if "loss" in row]
    assert all(row[name] > 0 for row in steps for name in ("gradient_norm", "depth_loss", "balance_loss", "z_loss"))
    assert steps[1]["learning_rate"] > steps[-2]["learning_rate"] > steps[-1]["learning_rate"] > 0
    assert (
        steps[1]["muon_learning_rate"] == json.loads((trained / "training/run.json").read_text())["muon_learning_rate"]
    )
    assert all(
        len(row["expert_load"]["plan"]) == 4 and sum(row["expert_load"]["plan"]) == pytest.approx(1) for row in steps
    )


def test_the_logged_figures_are_the_steps_own_however_it_is_split(text_file, tmp_path):
    run = tiny_run(text_file, tmp_path / "whole", routing="moe", steps=1)
    model, batch = run.stepper.model, run.batch(0)
    (out := model(**batch.model_inputs(model.config))).loss.backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()
    loads = out.token_experts[1].experts.flatten().bincount(minlength=16) / out.token_experts[1].experts.numel()
    tiny_run(text_file, tmp_path / "split", routing="moe", steps=1, micro_rows=1).train()
    row = rows_of(tmp_path / "split")[1]
    assert (row["gradient_norm"], row["expert_load"]["1"]) == (pytest.approx(norm, 1e-4), pytest.approx(loads.tolist()))


def write_ids(path, ids):
    if path.suffix == ".npy":
        np.save(path, np.array(ids).reshape(4, -1))
    elif path.suffix == ".bin":
        header = np.array([20240801 if "32" in path.name else 20240520, 1, len(ids), *[0] * 253], "<i4").tobytes() * (
            "header" in path.name
        )
        path.write_bytes(header + np.array(ids, "<u4" if "32" in path.name else "<u2").tobytes())
    elif path.suffix == ".csv":
        path.write_text(f'Input_IDs\r\n"{ids}"\r\n')
    else:
        path.write_text(json.dumps({"input_ids": [*ids, 0, 0], "attention_mask": [1] * len(ids) + [0, 0]}))
    return path


@pytest.mark.parametrize("name", ["a.npy", "16.bin", "32.bin", "header.bin", "header32.bin", "a.jsonl", "a.csv"])
def test_token_ids_are_trained_on_as_they_are(name, trained, tmp_path):
    ids = torch.randint(20, 300, (2000,)).tolist()  # which no text would give
    run = tiny_run(write_ids(tmp_path / name, ids), tmp_path / "run", tokenizer=str(trained), routing="dense", steps=1)
    corpus = run.setup.corpus
    assert (corpus.train[:-1].tolist(), corpus.held_out[:-1].tolist()) == (ids[:1900], ids[1900:])


def test_token_ids_score_as_their_text_and_mistakes_are_named(trained, tmp_path, command):
    text = prose(40)
    ids = read_tokenizer(trained).encode(text).ids
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    files = (tmp_path / "a.txt", write_ids(tmp_path / "a.bin", ids))
    assert len({command("eval", trained, f"--data={each}", "--json").out for each in files}) == 1
    with pytest.raises(UsageError, match="--tokenizer"):
        tiny_run(files[1], tmp_path / "run")
    np.save(tmp_path / "floats.npy", np.ones(99))
    np.save(tmp_path / "pickled.npy", np.array([{}], object))
    np.array([*ids, -100], np.int32).tofile(tmp_path / "padded.bin")
    np.array(ids).tofile(tmp_path / "64.bin")
    write_ids(tmp_path / "large.npy", [5000] * 400)
    write_ids(tmp_path / "labels.jsonl", [5, -100])
    causes = {"floats.npy": "whole numbers", "pickled.npy": "no array", "64.bin": "64 bits", "large.npy": "5,000"}
    for name, cause in (causes | {"labels.jsonl": "whole numbers", "padded.bin": "whole numbers"}).items():
        assert cause in command("eval", trained, f"--data={tmp_path / name}", status=2).err


def from_model(source, data, **changes):
    return Settings.from_flat(FROM | {"start_from": str(source), "data": [str(data)]} | changes)


@pytest.mark.parametrize("name", ["llama with biases, tied", "granite", "granitemoe", "qwen2_moe", "gemma3", "gpt_oss"])
def test_a_tuned_model_with_no_routing_is_its_own_stock_architecture(name, text_file, trained, tmp_path):
    if name in ("gemma3", "gpt_oss"):
        (stock := new_family(name, vocab_size=320)).save_pretrained(tmp_path / "base")
    else:
        kind, changes = STOCK.get(name) or (name, MOES[name])
        stock = save_stock(tmp_path / "base", kind, **changes, vocab_size=320)
    copy_tokenizer(trained, tmp_path / "base")
    (run := Run(from_model(tmp_path / "base", text_file, steps=2, learning_rate=0.003), tmp_path / "run")).train()
    tuned, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "run"), random_ids(1, 30)
    assert type(tuned) is type(stock) and not torch.allclose(tuned(ids).logits, stock(ids).logits, atol=0.01)
    close(tuned(ids).logits, run.stepper.model.eval()(ids).logits, 2e-4)
    assert (
        Run(
            from_model(tmp_path / "base", text_file, steps=3, learning_rate=0.003), tmp_path / "run", resume=True
        ).resumed_from
        == 2
    )


def test_twins_start_from_one_trained_model(text_file, trained, tmp_path, command):
    stock = save_stock(tmp_path / "base", "llama", vocab_size=320, tie_word_embeddings=True, num_hidden_layers=4)
    copy_tokenizer(trained, tmp_path / "base")
    twins, ids = twin_settings([], from_model(tmp_path / "base", text_file, steps=2)), random_ids(1, 40)
    models = {name: Run(twin, tmp_path / name).stepper.model.eval() for name, twin in twins.items()}
    assert [models[name].config.dropped_layers for name in ("control", "other-control")] == [[1, 3], [1]]
    assert all(
        torch.equal(each.model.layers[2].mlp.up_proj.weight, stock.model.layers[2].mlp.up_proj.weight)
        for each in models.values()
    )
    for name in ("dense", "experts"):
        close(models[name](ids).logits, stock(ids).logits, 1e-4)
    assert models["depth"].config.depth_layers == [1, 3] and models["experts"].model.planner.votes.any()

    flags = [f"--set={key}={value}" for key, value in FROM.items()]
    flags += [
        f"--from={tmp_path / 'base'}",
        f"--data={text_file}",
        "--steps=2",
        "--threads=1",
        f"--out={tmp_path / 'study'}",
    ]
    assert [*json.loads(command("compare", *flags, "--json").out)["twins"]] == [*twins]
    assert "dense, depth, experts, both" in command("compare", *flags, "--twin=moe", status=2).err


def test_depth_must_beat_the_better_of_two_controls():
    twins = twin_settings(["control", "depth"], Settings(size="micro", model={"num_hidden_layers": 4}))
    assert [twins[name].model["num_hidden_layers"] for name in ("control", "other-control")] == [2, 3]

    def runs(score):
        figures = dict.fromkeys(("decode_tokens_per_second", "flops_per_token", "cache_bytes_per_token"), 1)
        training = dict.fromkeys(("parameters", "active_parameters", "tokens", "tokens_per_second"), 1)
        unrouted = {"realised_share": {}, "expert_use": [], "sources": {}, "training": training}
        return [figures | unrouted | {"seed": seed, "bits_per_byte": score + seed / 1000} for seed in range(3)]

    results = {"dense": runs(3), "control": runs(2.1), "other-control": runs(1.9), "depth": runs(2)}
    assert summarise(results)["depth"]["against"]["control"]["verdict"] == "loss"


def test_inspect_shows_what_each_file_of_a_corpus_uses(trained, tmp_path, command):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "<b>.txt").write_text(prose(40), encoding="utf-8")
    (tmp_path / "data" / "loud.txt").write_text(prose(20).upper(), encoding="utf-8")
    flags = [f"--out={tmp_path / 'a.html'}", f"--data={tmp_path / 'data'}"]
    files = json.loads(command("inspect", trained, *flags, "--weights=f32", "--json").out)["files"]
    assert len(files) == 2 and "&lt;b&gt;.txt" in (tmp_path / "a.html").read_text()
    for name, use in files.items():
        scored = json.loads(command("eval", trained, f"--data={name}", "--json").out)
        assert (use["experts"], use["blocks"]) == (scored["expert_use"], [1, scored["realised_share"]["1"]])
    new_model("moe", vocab_size=320).save_pretrained(tmp_path / "moe")
    copy_tokenizer(trained, tmp_path / "moe")
    for use in json.loads(command("inspect", tmp_path / "moe", *flags, "--json").out)["files"].values():
        assert [sum(shares) for shares in use["token_experts"].values()] == pytest.approx([4, 4])
    assert "Experts of layer 2" in command("inspect", tmp_path / "moe", *flags).out
    assert "Give either" in command("inspect", trained, *flags, "--prompt=a", status=2).err
