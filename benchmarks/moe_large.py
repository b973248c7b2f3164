"""A random model of OLMoE's shape, with 6.9B parameters: the peak memory to pack it as int4 and generate from it.

It writes 14 GB of weights to the cache folder, and 4 GB more when it packs them.
"""

import json
import shutil
import time

import torch
from common import print_row, random_prompts, work_folder
from moe_memory import tokens_and_peak
from safetensors.torch import save_file
from transformers import OlmoeConfig

from bypath.checkpoint.arch import read_architecture
from bypath.model.causal_lm import BypathForCausalLM

SHAPE = {"intermediate_size": 1024, "num_experts": 64, "num_experts_per_tok": 8, "vocab_size": 50304}
EXPERT_BYTES = 10**9


def write_model(folder):
    """A shard for each layer, with a tensor for each expert, as the published model has."""
    config = OlmoeConfig(hidden_size=2048, num_hidden_layers=16, num_attention_heads=16, **SHAPE)
    config.save_pretrained(folder)
    architecture, shards = read_architecture(config.to_dict()), {}
    with torch.device("meta"):
        tensors = BypathForCausalLM(architecture.config).state_dict()
    for name, tensor in tensors.items():
        shard = shards.setdefault(f"model-{name.split('.')[2] if '.layers.' in name else 'rest'}.safetensors", [])
        shard += architecture.locate(name, list(tensor.shape), ())
    noise = (
        0.02 * torch.randn(2 * config.vocab_size * config.hidden_size)
    ).bfloat16()  # drawing all would take minutes

    def random_tensor(shape):
        start = int(torch.randint(len(noise) // 2, ()))
        return noise[start:][: torch.Size(shape).numel()].view(shape).clone() + (len(shape) == 1)

    for shard, slices in shards.items():
        save_file({each.name: random_tensor(each.shape) for each in slices}, folder / shard)
    index = {"weight_map": {each.name: shard for shard, slices in shards.items() for each in slices}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(tensor.numel() for tensor in tensors.values())


if __name__ == "__main__":
    folder = work_folder() / "olmoe-shape"
    try:
        print(f"{write_model(folder):,} parameters")
        print_row("Start", "Peak MB", "Seconds")
        for start in ("First: packs and generates", "Second: generates"):
            started = time.perf_counter()
            _, peak = tokens_and_peak(
                str(folder), "int4", EXPERT_BYTES, random_prompts(1, 512, SHAPE["vocab_size"]), 32
            )
            print_row(start, f"{peak / 1e6:,.0f}", f"{time.perf_counter() - started:.0f}")
    finally:
        shutil.rmtree(folder)
