"""That twins differ only in routing, and that the verdict is fair."""

import json

import pytest
from support import tiny_flags

from bypath.evaluate.verdict import judge
from bypath.train.recipes import model_config
from bypath.train.settings import Settings
from bypath.train.twins import twin_settings


def twin_configs(names, **settings):
    return {name: model_config(twin) for name, twin in twin_settings(names, Settings.from_flat(settings)).items()}


@pytest.mark.parametrize("size", ["tiny", "small", "large"])
def test_twins_cost_what_their_baselines_do(size):
    flops = {
        name: config.spec().flops_per_token(config.max_position_embeddings, config.depth_capacity)
        for name, config in twin_configs([], size=size).items()
    }
    assert flops["experts"] == flops["dense"]
    assert flops["control"] == pytest.approx(flops["depth"], rel=0.01)
    assert flops["depth"] < flops["dense"]


def test_a_setting_reaches_only_the_twins_that_it_is_for():
    configs = twin_configs(["depth", "experts"], depth_layers=[0], num_experts=5, head_dim=16)
    assert {name: (config.depth_layers, config.num_experts, config.head_dim) for name, config in configs.items()} == {
        "dense": ([], 0, 16),
        "depth": ([0], 0, 16),
        "experts": ([], 5, 16),
    }


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [([1.7, 1.8], "win"), ([2.2, 2.3], "loss"), ([1.9, 1.9], "tie"), ([1.3, 2.1], "tie"), ([2.1, 2.1], "tie")],
)
def test_a_gap_inside_either_spread_is_a_tie(scores, verdict):
    assert judge(scores, [1.9, 2.1]) == {"gap": pytest.approx(sum(scores) / 4 - 1), "verdict": verdict}


def test_compare_reports_what_eval_finds_and_resumes(command, text_file, tmp_path):
    data, out = text_file, tmp_path / "study"
    flags = ["compare", *tiny_flags(data, steps=6), "--twin=both", "--out", out]
    assert "One seed shows no spread" in command(*flags).out
    figures = json.loads(command(*flags, "--seeds=2", "--resume", "--json").out)
    assert figures == json.loads((out / "comparison.json").read_text())

    dense, both = figures["twins"].values()
    assert [run["training"]["resumed_from_step"] for run in both["runs"]] == [6, 0]
    assert len({run["tokens"] for run in dense["runs"] + both["runs"]}) == 1
    assert both["spread"] > 0
    assert both["against"]["dense"]["gap"] == pytest.approx(both["bits_per_byte"] / dense["bits_per_byte"] - 1)
    alone = json.loads(command("eval", out / "both-1", "--data", data, "--held-out", "--context=64", "--json").out)
    assert alone["bits_per_byte"] == both["runs"][1]["bits_per_byte"]
    assert f"{both['bits_per_byte']:.4f}" in (out / "comparison.html").read_text()
