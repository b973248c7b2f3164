"""A response that prefers its plan: the kernel against the torch rule, and what the rule promises."""

import json

import pytest
import torch
from support import close, new_model, open_packed, random_ids, saved_model, shared_engine

import bypath
from bypath.engine.runtime import Runtime
from bypath.evaluate.trace import trace
from bypath.model.ffn.token_moe import StickyPlan
from bypath.spec import FfnSpec

PROMPT, ANSWER = random_ids(14).tolist(), random_ids(70, seed=1).tolist()


def half(slots=10):
    return slots * open_packed(saved_model("moe"), "int8").layout.expert_bytes


def test_the_rule_on_an_example():
    plan, logits = StickyPlan(FfnSpec("token_moe", 1, 6, 3), 3, 0.2, 1), torch.tensor([0.0, 0, 7, 10, 9, 8])
    plan.update(torch.tensor([0, 1, 2]), torch.tensor([0.2, 0.5, 0.3]))
    # The best two always run. The bonus of 3.7 lifts member 2 over expert 5, but not the other members.
    assert plan.choose(torch.tensor([3, 4, 5]), logits, logits, logits.softmax(0)).tolist() == [3, 4, 2]
    assert plan.members.nonzero()[:, 0].tolist() == [2, 3, 4]


@pytest.mark.parametrize("changes", [{}, {"normalise_top_k": False, "experts_per_token": 6}, {"experts_per_token": 1}])
def test_the_kernel_follows_the_torch_rule(tmp_path, changes):
    new_model("moe", **changes).save_pretrained(tmp_path)
    native, oracle, exact = (
        torch.tensor(bypath.Engine(tmp_path, "f32", backend=backend, stickiness=stickiness).score(PROMPT, ANSWER))
        for backend, stickiness in (("native", 0.3), ("torch", 0.3), ("native", 0))
    )
    close(native, oracle, 1e-4)
    assert native[0] == exact[0] and (native - exact).abs().max() > 0.01  # the prompt runs exact


def test_scoring_follows_the_rule_of_generation():
    engine = shared_engine("moe", stickiness=0.3)
    (done,) = engine.generate([PROMPT], 50, 1.0, 0, logprobs=0)
    expected = [each[token] for each, token in zip(done.logprobs, done.token_ids)]
    assert engine.score(PROMPT, done.token_ids) == pytest.approx(expected, abs=1e-5)


def test_tokens_depend_on_neither_neighbours_nor_what_is_cached():
    options = {"stickiness": 0.3, "expert_bytes": half()}
    busy = bypath.Engine(saved_model("moe"), **options)
    (first,) = busy.generate([PROMPT], 20, 1.0, 0)
    prompts = [PROMPT, PROMPT[:9], [*PROMPT, *first.token_ids, 3], [5]]
    together = busy.generate(prompts, 40, 1.0, 0, logprobs=0)
    alone = [
        bypath.Engine(saved_model("moe"), **options).generate([each], 40, 1.0, 0, logprobs=0)[0] for each in prompts
    ]
    assert [done.logprobs for done in together] == [done.logprobs for done in alone]
    assert together[2].stats["cached_tokens"] == len(PROMPT)  # the answer ran under a plan, and now runs exact


def test_the_plans_size_follows_the_budget():
    def scores(**options):
        return bypath.Engine(saved_model("moe"), **options).score(PROMPT, ANSWER)

    assert scores(stickiness=0.3) == scores(stickiness=0.3, expert_bytes=half())
    assert scores(stickiness=0.3) != scores(stickiness=0.3, expert_bytes=half(14))
    assert scores(stickiness=0.3, expert_bytes=half(20)) == pytest.approx(scores(), abs=0.1)


def test_eval_prints_the_kl_beside_the_bytes_saved_and_inspect_marks_the_loads(trained, tmp_path, text_file, command):
    new_model("moe", vocab_size=320, token_expert_intermediate_size=1200, initializer_range=0.05).save_pretrained(
        tmp_path
    )
    (tmp_path / "tokenizer.json").write_bytes((trained / "tokenizer.json").read_bytes())
    flags = [tmp_path, "--weights", "int8", "--expert-mb", 3]
    scoring = ["eval", *flags, "--data", text_file, "--context", 96, "--windows", 2, "--stickiness", 0.3]
    figures = json.loads(command(*scoring, "--json").out)
    assert 0 < figures["decode_expert_bytes_per_token"] < 0.8 * figures["exact_decode_expert_bytes_per_token"]
    assert figures["kl"] > 0 and f"KL {figures['kl']:.4f}" in command(*scoring).out

    page = tmp_path / "routing.html"
    traced = json.loads(command("inspect", *flags, "--prompt", "The miller", "--out", page, "--json").out)
    assert page.read_text().count('<i class="loaded" style') == traced["expert_loads"] > 20


def test_only_chosen_experts_are_loaded():
    figures = trace(Runtime(saved_model("moe"), expert_bytes=half(6), stickiness=0.2), [PROMPT], 30)
    for layer in (figures["layers"][0], figures["layers"][2]):
        assert all(set(loaded) <= set(chosen) for loaded, chosen in zip(layer["loaded"], layer["experts"], strict=True))
        assert any(layer["loaded"][len(PROMPT) :])
