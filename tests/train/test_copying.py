"""A new model's first weights already copy from the context."""

import pytest
import torch
from support import tiny_run

from bypath.errors import UsageError
from bypath.model.causal_lm import BypathForCausalLM
from bypath.train.copying import wire_copying
from bypath.train.recipes import model_config, resolve
from bypath.train.settings import Settings
from bypath.train.twins import twin_settings


def starts_copying(settings):
    return resolve(settings, model_config(settings)).copying_start


@pytest.mark.parametrize(("size", "routing"), [("mini", "experts"), ("tiny", "both"), ("small", "dense")])
def test_an_untrained_model_ranks_the_token_that_followed_last_time_high(size, routing):
    model = BypathForCausalLM(model_config(Settings(size=size, routing=routing))).eval()
    ids = torch.randperm(2000)[:160].view(4, 40).repeat(1, 2)

    def median_rank():
        logits = model(ids).logits[:, 41:-1]
        return (logits > logits.gather(2, ids[:, 42:, None])).sum(2).median()

    assert median_rank() > 700
    wire_copying(model, seed=0)
    assert median_rank() < 300  # of 2,048, through layers that are still random


def test_a_run_starts_so_unless_it_is_told_not_to(text_file, tmp_path):
    runs = [
        tiny_run(text_file, tmp_path / str(each), routing="dense", steps=1, copying_start=each)
        for each in (None, False)
    ]
    wired, plain = (run.stepper.model.model.embed_tokens.weight.std() for run in runs)
    assert wired > 10 * plain


@pytest.mark.parametrize("changes", [{"routing": "qmod"}, {"size": "micro"}, {"model": {"qk_norm": False}}], ids=str)
def test_a_reference_recipe_or_a_shape_that_cannot_hold_the_circuit_goes_without(changes):
    assert starts_copying(Settings())
    assert not starts_copying(Settings(**changes))


def test_asking_for_it_where_it_cannot_be_is_refused():
    with pytest.raises(UsageError, match="two layers that run every token"):
        starts_copying(Settings(size="micro", routing="depth", copying_start=True))


@pytest.mark.parametrize(("twin", "expected"), [("experts", True), ("slmoe", False)])
def test_twins_all_have_it_or_none_does(twin, expected):
    assert {starts_copying(each) for each in twin_settings([twin], Settings()).values()} == {expected}
