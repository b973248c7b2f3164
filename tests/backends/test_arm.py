"""The engine on emulated aarch64, against this machine. `make test-arm` fetches the emulator and runs this."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from backends import arm_worker
from gguf_files import TELLING_TYPES, quantised
from support import ROOT, new_model

from bypath.backends.cpu import formats
from bypath.plugins import plugin_names

ARM_ROOT = os.environ.get("BYPATH_ARM_ROOT")
OPTIONS = {
    **{routing: {} for routing in ("dense", "depth", "skipping", "recurrent")},
    "experts": {"expert_bytes": 60_000},
    "whole": {"expert_bytes": 600_000},
    "moe": {"expert_bytes": 200_000, "stickiness": 0.2},
}

pytestmark = pytest.mark.skipif(not ARM_ROOT, reason="run make test-arm")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folders = {routing: tmp_path_factory.mktemp(routing) for routing in OPTIONS}
    for routing, folder in folders.items():
        new_model(routing, initializer_range=0.08).save_pretrained(folder)
    listed = [
        (str(folders[each]), weights, OPTIONS[each]) for each in OPTIONS for weights in plugin_names(formats.__name__)
    ]
    gguf = quantised(tmp_path_factory.mktemp("gguf"), [*TELLING_TYPES, "Q8_0", "MXFP4", "IQ3_S"])
    listed.append((str(gguf), None, {"expert_bytes": 400_000}))
    return listed, [arm_worker.run(*case)["logprobs"] for case in listed]


@pytest.mark.parametrize(("cpu", "isa"), [("neoverse-n1", "arm-dot"), ("cortex-a72", "plain")])
def test_every_format_and_routing_agrees_with_this_machine(cases, cpu, isa):
    root, (listed, expected) = Path(ARM_ROOT).resolve(), cases
    emulator = [root / "usr/bin/qemu-aarch64-static", "-cpu", cpu, "-L", root, root / "usr/bin/python3.11"]
    paths = {"PYTHONHOME": str(root / "usr"), "PYTHONPATH": f"{ROOT / 'src'}:{root / 'site'}"}
    command = [*emulator, arm_worker.__file__, json.dumps(listed)]
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True, timeout=3600)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["isa"] == isa
    for case, result, logprobs in zip(listed, found["results"], expected, strict=True):
        assert result["is_invariant"], case
        # The integers are equal. libm's exp and cos may differ in a last bit, which can move a quantised input.
        assert np.abs(np.array(result["logprobs"]) - logprobs).mean() < (1e-5 if case[1] == "f32" else 5e-3), case
