"""Two gloo processes against one, at the same global batch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import close

WORKER = Path(__file__).with_name("distributed_worker.py")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.fixture(scope="module")
def results(text_file, tmp_path_factory):
    found = []
    for launcher in ([], TORCHRUN):
        paths = os.pathsep.join(filter(None, [str(WORKER.parents[1]), os.environ.get("PYTHONPATH")]))
        out, environment = tmp_path_factory.mktemp("run"), os.environ | {"PYTHONPATH": paths}
        subprocess.run([sys.executable, *launcher, WORKER, text_file, out], env=environment, check=True, timeout=240)
        found.append(torch.load(out / "results.pt"))
    return found


@pytest.mark.parametrize("case", ["full", "no targets on one rank", "all padding"])
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_the_gradient_is_that_of_one_process(results, parallel, case):
    one, two = results
    close(two[parallel, case], one[parallel, case])


@pytest.mark.parametrize("case", ["trained", "resumed", "whole experts"])
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_run_is_that_of_one_process(results, parallel, case):
    one, two = results
    close(two[parallel, case], one[parallel, case], 2e-3)


def test_sharded_bfloat16_steps_finish_with_float32_routers_whatever_each_rank_selects(results):
    losses, logits, routers = results[1]["edges"]
    assert losses[2] < losses[0] and losses[4] < losses[3]
    assert (logits, routers) == ("torch.bfloat16", {"torch.float32"})


def test_trainer_in_two_processes_gives_the_weights_thresholds_and_bias_of_one(results):
    one, two = results
    close(two["trainer"], one["trainer"])


def test_token_experts_are_balanced_over_the_whole_batch(results):
    one, two = results
    assert all(bias.any() for bias in one["moe"])
    close(two["moe"], one["moe"])
