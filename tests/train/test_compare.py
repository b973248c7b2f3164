"""That twins differ only in routing, and that the verdict is fair."""

import json

import pytest
from support import prose, tiny_flags

from bypath.errors import UsageError
from bypath.evaluate.verdict import judge, router_faults
from bypath.train.recipes import model_config
from bypath.train.settings import Settings
from bypath.train.twins import swept_twins, twin_settings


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
    three = [*scores, sum(scores) / 2]
    assert judge(three, [1.9, 2.0, 2.1]) == {"gap": pytest.approx(sum(scores) / 4 - 1), "verdict": verdict}
    assert judge(scores, [1.9, 2.0, 2.1])["verdict"] == "unproven"
    assert judge(three, [1.9, 2.0, 2.1], routers_work=False)["verdict"] == verdict.replace("win", "unproven")


@pytest.mark.parametrize(
    ("share", "use", "fault"),
    [
        (0.13, [0.7, 0.3, 0, 0], ""),
        (0.07, [], "layer 1 ran 7.0%"),
        (0.13, [0.7, 0.3, 0, 0, 0], "only 2 of 5"),
        (0.13, [1, 1, 0, 0], "same plan"),
    ],
)
def test_a_router_that_is_dead_or_off_its_capacity_is_found(share, use, fault):
    faults = router_faults({"realised_share": {"1": share}, "capacity": 0.125, "expert_use": use})
    assert [fault in each for each in faults] == [True] * bool(fault)


def test_compare_reports_what_eval_finds_and_resumes(command, text_file, tmp_path):
    sources, out = [text_file, tmp_path / "sums.txt"], tmp_path / "study"
    sources[1].write_text(prose(300).upper(), encoding="utf-8")
    flags = ["compare", *tiny_flags(text_file), "--data", sources[1], "--steps=6", "--twin=both", "--threads=1"]
    flags += ["--out", out]
    assert "One seed shows no spread" in command(*flags).out
    figures = json.loads(command(*flags, "--seeds=2", "--resume", "--json").out)
    assert figures == json.loads((out / "comparison.json").read_text())

    dense, both = figures["twins"].values()
    assert [run["training"]["resumed_from_step"] for run in both["runs"]] == [6, 0]
    assert len({run["tokens"] for run in dense["runs"] + both["runs"]}) == 1
    assert both["spread"] > 0
    assert both["against"]["dense"]["gap"] == pytest.approx(both["bits_per_byte"] / dense["bits_per_byte"] - 1)
    assert both["against"]["dense"]["verdict"] == "unproven"

    def evaluated(*paths):
        data = [f"--data={path}" for path in paths]
        return json.loads(command("eval", out / "both-1", *data, "--held-out", "--context=64", "--json").out)

    whole, found = evaluated(*sources), both["runs"][1]
    for key in ("bits_per_byte", "loss", "windows", "expert_use"):
        assert found[key] == pytest.approx(whole[key])
    assert found["flops_per_token"] == pytest.approx(whole["flops_per_token"], rel=1e-3)
    assert found["sources"][str(sources[1])] == evaluated(sources[1])["bits_per_byte"]
    assert f"{both['bits_per_byte']:.4f}" in (out / "comparison.html").read_text()


def test_a_sweep_makes_a_twin_for_each_value_where_the_key_has_an_effect():
    twins = swept_twins(["depth", "experts"], Settings(), "depth_layers=[0,1], [2]")
    assert {name: model_config(twin).depth_layers for name, twin in twins.items()} == {
        **{"dense": [], "experts": []},
        **{"depth depth_layers=[0,1]": [0, 1], "depth depth_layers=[2]": [2]},
    }
    twins = swept_twins(["dense"], Settings(minutes=1), "tokens=10,20")
    assert [(twin.minutes, twin.tokens) for twin in twins.values()] == [(1, None), (None, 10), (None, 20)]


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [("size", "KEY=A,B,C"), ("seed=1,2", "share"), ("num_experts=2,4", "none of these"), ("sise=2", "Did you mean")],
)
def test_a_sweep_that_cannot_work_is_refused(sweep, cause):
    with pytest.raises(UsageError, match=cause):
        swept_twins(["depth"], Settings(), sweep)


def test_a_users_report_is_not_replaced(command, text_file, tmp_path):
    (tmp_path / "comparison.html").write_text("mine")
    assert "would be replaced" in command("compare", "--data", text_file, "--out", tmp_path, "--resume", status=2).err
    assert (tmp_path / "comparison.html").read_text() == "mine"
