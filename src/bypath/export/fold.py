"""A routed model under one plan, as the config and tensors of a stock Llama or Qwen3."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from bypath.backends.cpu.sizes import BLOCK, round_up
from bypath.checkpoint.arch.base import SAME_NAME_FIELDS
from bypath.config import BypathConfig
from bypath.errors import UsageError, log
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.context import LayerPlan
from bypath.model.planning import AnyPlan, layer_plans
from bypath.tensors import EMBEDDING, HEAD

FOLDED_KINDS = {"dense", "sequence_moe", "neuron_pool"}
OPEN_GATE = 32.0  # silu(32) is 32 in float32, so a neuron with this constant gate is linear
Parts = list[tuple[Tensor, Tensor, Tensor]]  # gate, up and down, each with a row for a neuron


def check_foldable(config: BypathConfig) -> None:
    if unknown := {ffn.kind for layer in config.spec().layers for ffn in layer.ffns} - FOLDED_KINDS:
        raise UsageError(f"An FFN of the kind {min(unknown)} cannot be folded. Try --format standalone.")
    if config.qk_norm_across_heads:
        raise UsageError("No stock dense model has qk_norm_across_heads. Try --format standalone.")
    if config.depth_layers:
        raise UsageError("Depth routing has no stock form: each token picks its blocks. Try --format standalone.")
    if config.dropped_layers and config.bypass_rank:
        raise UsageError("A dropped layer's bypass has no place in a stock model. Convert with --rank 0 to export.")
    if config.has_pools() and config.qk_norm:
        raise UsageError("A converted Qwen3 cannot be exported: its plan has offsets, and Qwen3's FFN has no bias.")
    if not config.qk_norm and config.hidden_size % config.num_attention_heads:
        raise UsageError("This model would export as a Llama, whose hidden size must be a multiple of its heads.")


@torch.no_grad()
def fold(model: BypathForCausalLM, plan: AnyPlan | None) -> tuple[PreTrainedConfig, dict[str, Tensor]]:
    """`plan` is for one document. It holds at every position of the result."""
    config = model.config
    kept = [(block, part) for block, part in zip(model.model.layers, layer_plans(plan, config)) if not block.is_dropped]
    ffns = [_fold_ffn(block, part, biased=config.has_pools()) for block, part in kept]
    widths = [len(ffn["gate_proj.weight"]) for ffn in ffns]
    width = round_up(max(*widths, 1), BLOCK) if config.has_plan() else max(*widths, 1)
    if max(widths) > min(widths):
        log.warning(f"A stock model has one FFN width, so every layer is padded to {width}.")

    stock = _stock_config(config, len(kept), width)
    tensors = {
        EMBEDDING: model.model.embed_tokens.weight * config.embedding_scale,
        "model.norm.weight": model.model.norm.weight,
    }
    if not stock.tie_word_embeddings:
        tensors[HEAD] = model.lm_head.weight
    for layer, ((block, _), ffn) in enumerate(zip(kept, ffns)):
        own = {name: value for name, value in block.state_dict().items() if "self_attn" in name or "layernorm" in name}
        if stock.attention_bias:
            for name in (f"self_attn.{each}_proj" for each in "qkvo"):
                own.setdefault(f"{name}.bias", torch.zeros(len(own[f"{name}.weight"])))
        for name, value in ffn.items():
            padded = (
                value if name == "down_proj.bias" else F.pad(value, (0, 0) * (value.ndim - 1) + (0, width - len(value)))
            )
            own[f"mlp.{name}"] = padded.T if name == "down_proj.weight" else padded
        tensors |= {f"model.layers.{layer}.{name}": value for name, value in own.items()}
        ffn.clear()
    return stock, {name: tensor.detach().contiguous() for name, tensor in tensors.items()}


def _fold_ffn(block: Any, plan: LayerPlan, biased: bool) -> dict[str, Tensor]:
    none = torch.zeros(0, len(block.input_layernorm.weight))
    parts: Parts = [(none, none, none)]
    if (mlp := block.mlp) is not None:
        parts.append((mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T))
    offset, linear = torch.zeros(none.shape[1]), 0
    if (bank := block.experts) is not None and plan.experts is not None and plan.weights is not None:
        for expert, weight in zip(plan.experts[0], plan.weights[0] * bank.scale):
            parts.append((bank.gate_proj[expert], bank.up_proj[expert], bank.down_proj[expert].T * weight))
    if (pool := block.neurons) is not None and plan.neurons is not None and plan.offsets is not None:
        rows, offset = plan.neurons[0], plan.offsets[0]
        parts.append((pool.gate_proj[rows], pool.up_proj[rows] * pool.gain[rows, None], pool.down_proj[rows]))
        if pool.correction is not None:
            reads, linear = pool.correction.reads, len(pool.correction.reads)
            parts.append((torch.zeros_like(reads), reads / OPEN_GATE, pool.correction.writes))
    gate, up, down = map(torch.cat, zip(*parts))
    ffn = {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down}
    if biased:
        gates = F.pad(torch.zeros(len(gate) - linear), (0, linear), value=OPEN_GATE)
        ffn |= {"gate_proj.bias": gates, "up_proj.bias": torch.zeros(len(up)), "down_proj.bias": offset.clone()}
    return ffn


def _stock_config(config: BypathConfig, layers: int, width: int) -> PreTrainedConfig:
    fields = {name: value for name, value in config.to_dict().items() if name in SAME_NAME_FIELDS}
    fields |= {"num_hidden_layers": layers, "intermediate_size": width, "dtype": "float32"}
    fields["max_position_embeddings"] = config.windowless_context()
    # A scaled embedding is no longer the head.
    fields["tie_word_embeddings"] = config.tie_word_embeddings and config.embedding_scale == 1
    fields["attention_bias"] = config.qkv_bias or config.output_bias
    if config.qk_norm:
        return AutoConfig.for_model("qwen3", architectures=["Qwen3ForCausalLM"], **fields)
    # Also for Qwen2's attention: under that model_type, transformers would put Qwen's tokenizer in place of ours.
    return AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], mlp_bias=config.has_pools(), **fields)
