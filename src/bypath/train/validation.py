"""The held-out check during training: the causal loss beside the top-k loss, and what the routers really do."""

import math
from typing import Any

import numpy as np
import torch

from bypath.data.corpus import PROMPT_TOKENS
from bypath.errors import UsageError
from bypath.evaluate.verdict import is_off_capacity
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.ffn.sequence_moe import expert_counts
from bypath.model.losses import IGNORED
from bypath.train.batches import Batch, cut_rows
from bypath.train.hardware import Hardware

ROWS_AT_ONCE = 4
LOSS_GAP = 0.05  # nats


def validation_batch(tokens: np.ndarray, rows: int, row_length: int) -> Batch:
    length = min(row_length, len(tokens) - 1)
    if length < 1:
        raise UsageError("Too little text is held out to validate on. Add text, or raise held_out_share with --set.")
    starts = np.linspace(0, len(tokens) - length - 1, min(rows, (len(tokens) - 1) // length), dtype=np.int64)
    return cut_rows(tokens, starts, length, torch.full((len(starts),), max(1, min(PROMPT_TOKENS, length // 2))))


@torch.no_grad()
def validate(model: BypathForCausalLM, batch: Batch, sizes: np.ndarray, hardware: Hardware) -> dict[str, Any]:
    """`sizes` gives each token's bytes."""
    config = model.config
    totals = dict.fromkeys(("threshold", "top_k") if config.depth_layers else ("threshold",), 0.0)
    ran, counts = dict.fromkeys(config.depth_layers or (), 0), torch.zeros(config.num_experts)
    model.eval()
    for start in range(0, len(batch.inputs), ROWS_AT_ONCE):
        part = batch.part(slice(start, start + ROWS_AT_ONCE), hardware.device)
        for rule in totals:
            # The threshold rule has dynamic shapes, which would compile again and again.
            with hardware.autocast(), torch.compiler.set_stance("force_eager"):
                out = model(**part.model_inputs(config), depth_rule=rule, return_logits=False)
            totals[rule] += (out.cross_entropy * out.scored_tokens).item()
            if rule == "threshold":
                ran = {layer: count + int(out.routes[layer].selected.sum()) for layer, count in ran.items()}
                counts += expert_counts(out.plan).cpu() if config.num_experts else 0
    model.train()

    scored = batch.targets[batch.targets != IGNORED].numpy()
    figures: dict[str, Any] = {
        "causal_loss": totals["threshold"] / len(scored),
        "bits_per_byte": totals["threshold"] / math.log(2) / max(1, int(sizes[scored].sum())),
    }
    if config.depth_layers:
        figures["top_k_loss"] = totals["top_k"] / len(scored)
        figures["realised_share"] = {str(layer): count / batch.inputs.numel() for layer, count in ran.items()}
    if config.num_experts:
        figures["experts_used"] = int((counts > 0).sum())
    return figures


def routing_warnings(figures: dict[str, Any], capacity: float) -> list[str]:
    """Where inference has parted from what training saw."""
    warnings = [
        f"Layer {layer} runs {share:.1%} of held-out tokens, but trains on {capacity:.1%}."
        for layer, share in figures.get("realised_share", {}).items()
        if is_off_capacity(share, capacity)
    ]
    if (gap := figures["causal_loss"] - figures.get("top_k_loss", math.inf)) > LOSS_GAP:
        warnings.append(f"The causal loss is {gap:.2f} above the top-k loss, which looks ahead. Trust the causal one.")
    return warnings
