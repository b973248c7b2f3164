"""Two peers of `convert --ffn`, on transformers' own model: GRIFFIN (arXiv:2404.01365), and one fixed set of neurons.

Under both, as under ours, the prompt runs dense and only what follows it is pruned.
"""

import copy

import torch
import torch.nn.functional as F
from common import work_folder
from transformers import AutoModelForCausalLM

from bypath.checkpoint.reader import Checkpoint
from bypath.convert.run import save_converted
from bypath.convert.surgery import rebuild


class Pruner:
    """Sits on the input of one layer's down projection."""

    def __init__(self, down, share):
        self.count, self.mask, self.statistic = round(share * down.in_features), None, None
        down.register_forward_pre_hook(self)

    def __call__(self, module, given):
        if self.mask is not None:
            return given[0] * self.mask
        self.statistic = F.normalize(given[0], dim=-1).norm(dim=1)  # [rows, neurons]

    def keep(self, statistic):
        self.mask = torch.zeros_like(statistic).scatter(1, statistic.topk(self.count).indices, 1.0)[:, None]


@torch.no_grad()
def peer_losses(folder, calibration, windows, prompt, share):
    """The mean loss on each window's tokens after the prompt, for the dense model and under each rule."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    pruners = [Pruner(layer.mlp.down_proj, share) for layer in model.model.layers]
    model.model(torch.tensor(calibration), use_cache=False)
    fixed = [pruner.statistic.mean(0, keepdim=True) for pruner in pruners]
    losses = {"dense": [], "GRIFFIN": [], "fixed": []}
    for ids in torch.tensor(windows).split(4):
        for pruner in pruners:
            pruner.mask = None
        asked = model(ids[:, :prompt], logits_to_keep=1)
        rules = {"dense": [], "GRIFFIN": [pruner.statistic for pruner in pruners], "fixed": fixed}
        for name, statistics in rules.items():
            for pruner, statistic in zip(pruners, statistics):
                pruner.keep(statistic)
            logits = torch.cat([asked.logits, model(ids[:, prompt:-1], cache=copy.deepcopy(asked.cache)).logits], 1)
            losses[name] += F.cross_entropy(logits.mT, ids[:, prompt:], reduction="none").mean(1).tolist()
    return losses


def timing_twin(folder, rule, share):
    """A model that reads what the rule does in a decoding step. Which neurons it reads is of no account."""
    twin = work_folder() / f"{folder.name}-{rule}-{share}"
    if not (twin / "config.json").exists():
        dense = Checkpoint(folder).model(torch.bfloat16)
        layers, width = dense.config.num_hidden_layers, dense.config.intermediate_size
        kept, tensors = round(share * width), {}
        for number, block in enumerate(dense.model.layers):
            gate, up, down = (each.weight.data for each in block.mlp.children())
            own = {"mlp.gate_proj.weight": gate[:kept], "mlp.up_proj.weight": up[:kept]}
            own |= {"mlp.down_proj.weight": down[:, :kept], "neurons.input_prior": torch.zeros(len(down))}
            own |= {"neurons.gate_proj": gate, "neurons.up_proj": up, "neurons.down_proj": down.T}
            own |= {"neurons.prior": torch.zeros(2, width), "neurons.gain": torch.ones(width)}
            own |= {"neurons.worth": torch.ones(width)}
            tensors |= {f"model.layers.{number}.{name}": tensor for name, tensor in own.items()}
        pools = {"shared_neurons": [0] * layers, "neurons_per_plan": [kept] * layers}
        save_converted(
            rebuild(dense, pools if rule == "GRIFFIN" else {"intermediate_size": kept}, tensors), folder, twin
        )
    return twin
