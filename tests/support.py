"""Small random models and text that many tests share."""

import json
import os
import random
import runpy
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import asdict
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from hypothesis import strategies as st
from safetensors.torch import load_file

from bypath import BypathConfig, BypathForCausalLM, Engine
from bypath.backends.cpu.store import Store
from bypath.checkpoint.arch import read_architecture
from bypath.checkpoint.source import open_source
from bypath.errors import UsageError
from bypath.spec import delta_net_spec
from bypath.train.loop import Run
from bypath.train.settings import Settings

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
GOLDEN = FIXTURES / "golden"
VARIANTS = ["qmod_a", "qmod_b", "slmoe_a", "slmoe_b"]
VOCAB, PREFIX = 83, 5

# Odd on purpose: no size fills a tile of the engine.
DENSE = {
    "vocab_size": VOCAB,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 400,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
}
DEPTH = {"depth_layers": [0, 2], "depth_capacity": 0.3, "depth_intermediate_size": 20}
EXPERTS = {"num_experts": 6, "experts_per_plan": 2, "expert_intermediate_size": 12, "plan_prefix": PREFIX}
ROUTINGS = {"dense": {}, "depth": DEPTH, "experts": EXPERTS | {"intermediate_size": 0}, "both": DEPTH | EXPERTS}
ROUTINGS["converted"] = {
    **{"num_hidden_layers": 4, "depth_layers": [2], "dropped_layers": [1], "bypass_rank": 3, "plan_prefix": PREFIX},
    **{"shared_neurons": [0, 56, 19, 56], "neurons_per_plan": [21, 0, 10, 0], "correction_rank": 5},
}
ROUTINGS["skipping"] = {"num_hidden_layers": 4, "depth_layers": [2], "dropped_layers": [1], "bypass_rank": 3}
CONVOLUTION = {"kind": "short_conv", "inputs": 120, "outputs": 40, "state_size": 120, "bias": True}
CONVOLUTION["tensors"] = {"conv.weight": [40, 1, 4], "conv.bias": [40]}
ROUTINGS["recurrent"] = {"layer_mixers": [CONVOLUTION, None, CONVOLUTION]}
ROUTINGS["moe"] = {
    **{"num_token_experts": 10, "experts_per_token": 4, "token_expert_intermediate_size": 20},
    **{"token_expert_layers": [0, 2], "shared_expert_intermediate_size": 12, "shared_expert_gate": True},
}
ROUTINGS["delta"] = ROUTINGS["moe"] | {
    **{"layer_mixers": [DELTA_NET := asdict(delta_net_spec(2, 10, 4, 6, 3)), None, DELTA_NET], "attention_gate": True},
    **{"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}},
    **{"sigmoid_router": True, "ranking_bias": True, "token_expert_scale": 1.5},
}
ROUTINGS["windows"] = {
    **{
        "num_hidden_layers": 4,
        "attention_window": 9,
        "attention_sinks": True,
        "value_norm": True,
        "activation": "gelu",
    },
    "layer_settings": [
        {},
        FULL_LAYER := {"attention_window": None, "head_dim": 20},
        {"kv_source": 0},
        {"kv_source": 1},
    ],
    **{"output_norms": True, "layer_scales": True, "layer_input_size": 6, "final_logit_softcapping": 5.0},
}
ROUTINGS["windows"]["layer_settings"][3] |= FULL_LAYER
CLUSTERS = {"num_experts": 3, "experts_per_plan": 1, "planner": "clusters", "plan_prefix": PREFIX}
ROUTINGS["whole"] = CLUSTERS | {"whole_experts": True, "depth_layers": [1], "depth_capacity": 0.3}
TRACKED = {"depth_tracking": True, "balance_bias_rate": 0.125}
NATIVE_ROUTINGS = [name for name in ROUTINGS if name != "converted"]  # a converted FFN runs on torch alone
TRAINED_ROUTINGS = ["dense", "depth", "experts", "both"]
TINY_RUN = {
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 320},
    **{"row_length": 64, "batch_rows": 4, "validations": 1, "validation_rows": 8, "compile": False},
    **{"device": "cpu", "precision": "float32"},
}


def new_model(routing, seed=0, **changes):
    torch.manual_seed(seed)
    fixed = {"balance_bias_rate": 0} if routing == "whole" else {}  # its planner does not learn
    model = BypathForCausalLM(BypathConfig(**DENSE | ROUTINGS[routing] | changes | fixed))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
        for name, parameter in model.named_parameters():
            if name.endswith("differences"):
                parameter.normal_(std=model.config.initializer_range / 3)
        for name, buffer in model.named_buffers():
            if name.endswith("votes"):
                buffer.normal_()
            if ".neurons." in name:
                buffer.uniform_(0.01, 0.2)
    return model.eval()


@cache
def shared_model(*arguments, **changes):
    with torch.random.fork_rng(devices=[]):  # or a test's draws would depend on whether it was the first to ask
        return new_model(*arguments, **changes)


_models = tempfile.TemporaryDirectory(prefix="bypath-models-")


@cache
def saved_model(routing):
    shared_model(routing).save_pretrained(Path(_models.name, routing))
    return Path(_models.name, routing)


@cache
def shared_engine(routing, weights="int8", threads=2, **options):
    return Engine(saved_model(routing), weights, threads, **options)


def torch_scores(model, context, continuation):
    ids = torch.tensor([context + continuation])
    logprobs = model(ids, plan_tokens=len(context)).logits[0].log_softmax(-1)
    return logprobs[len(context) - 1 : -1].gather(1, ids[0, len(context) :, None])[:, 0]


def tiny_run(data, out, resume=False, accept_data=False, **changes):
    return Run(Settings.from_flat(TINY_RUN | {"data": [str(data)]} | changes), out, resume, accept_data)


def tiny_flags(data, **changes):
    assignments = [f"--set={key}={json.dumps(value)}" for key, value in (TINY_RUN | changes).items()]
    return [f"--data={data}", *assignments]


def run_python(script, **environment):
    """What a script prints, in a new process."""
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def documents(least=1, most=20):
    return st.lists(st.integers(0, VOCAB - 1), min_size=least, max_size=most)


def random_ids(*shape, seed=0):
    return torch.randint(1, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(rows):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in rows])
    return ids, torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def gradients(model):
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return found


def golden_case(variant, case):
    tensors = load_file(GOLDEN / variant / "cases.safetensors")
    return {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(case + ".")}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def prose(lines, seed=0):
    """Text with a grammar small enough to learn in a few steps."""
    draw = random.Random(seed).choice
    who = ["The miller", "A heron", "Zoë", "Our café's cook", "The old ferry"]
    does = ["watches", "carries", "forgets", "mends", "counts"]
    what = ["the river", "seven baskets", "a naïve plan", "the 東京 train", "every lantern 🏮"]
    return "".join(f"{draw(who)} {draw(does)} {draw(what)} and {draw(does)} {draw(what)}.\n" for _ in range(lines))


def run_example(name, *arguments, run_name="__main__"):
    """In this process, which saves importing the libraries again. Returns the example's globals."""
    with patch("sys.argv", [name, *map(str, arguments)]):
        return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name=run_name)


def changed_names(model, before):
    return {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}


def open_packed(folder, weights):
    return Store(open_source(folder), weights).open()


def watched(runtime, prompt, most=6):
    """A request that never draws token 0, and the bits of each row of logits that it will take."""
    seen = []

    def sample(logits):
        seen.append(logits.tobytes())
        return int(logits[1:].argmax()) + 1

    return runtime.generation(prompt, most, sample), seen


def watched_run(runtime, prompt, most=6, scope=None):
    request, seen = watched(runtime, prompt, most)
    request.cache_scope = scope
    runtime.finish([request])
    return request, seen


def check_taken_or_refused(config):
    try:
        spec = read_architecture(config).config.spec()
    except UsageError as refusal:
        assert str(refusal)
    else:
        assert spec.flops_per_token(8, 1) > 0
