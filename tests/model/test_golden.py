"""Both reference formats, through the importer, against outputs of the reference implementations."""

import pytest
import torch
from support import GOLDEN, VARIANTS, close, golden_case

import bypath
from bypath.checkpoint.reader import Checkpoint
from bypath.model.depth import selection_loss

TOLERANCE = 1e-5


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("padding", ["", "_left", "_right"])
@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_stored_tensor(variant, mode, padding, attention):
    expected = golden_case(variant, mode + padding)
    model = bypath.load(GOLDEN / variant).train(mode == "train")
    model.set_attn_implementation(attention)
    inputs = {name: expected.pop(name) for name in ("input_ids", "attention_mask", "labels")}
    valid = inputs["attention_mask"].bool()
    out = model(**inputs)

    actual = {"logits": out.logits * valid[..., None], "ce_loss": out.cross_entropy, "loss": out.loss}
    for layer, route in out.routes.items():
        actual[f"router_logits.{layer}"], actual[f"selected.{layer}"] = route
        actual[f"router_bce.{layer}"] = selection_loss(*route)[valid].mean()
        actual["router_bce"] = out.router_losses["depth"]
        for metric in ("selected_fraction", "threshold_disagreement"):
            actual[f"{metric}.{layer}"] = out.router_metrics[f"layer_{layer}/{metric}"]
    if out.plan:
        actual |= {"router_logits": out.plan.logits, "expert_indices": out.plan.experts}
        actual |= {"expert_weights": out.plan.weights, "causal": valid & (valid.cumsum(1) >= out.plan.prefix[:, None])}
        actual |= {"router_aux_loss": out.router_losses["balance"], "router_z_loss": out.router_losses["z"]}
    if mode == "train":
        out.loss.backward()
        architecture = Checkpoint(GOLDEN / variant).architecture
        for name, parameter in model.named_parameters():
            grad = architecture.to_theirs(name, parameter.grad) if "slmoe" in variant else parameter.grad
            actual["grad." + architecture.stored_name(name)] = grad

    close({name: actual[name] for name in expected}, expected, TOLERANCE)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("case", ["greedy", "greedy_left", "greedy_short"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy(variant, case, use_cache):
    expected = golden_case(variant, case)
    model = bypath.load(GOLDEN / variant)
    ids, mask = expected.pop("input_ids"), expected.pop("attention_mask")
    out = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=16,
        use_cache=use_cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    actual = {"tokens": out.sequences[:, -16:], "step_logits": torch.stack(out.logits, 1)}
    if plan := model.make_plan(ids, mask):
        actual |= {"router_logits": plan.logits, "expert_indices": plan.experts, "expert_weights": plan.weights}
    whole = model(out.sequences[:, :-1], torch.nn.functional.pad(mask, (0, 15), value=1))
    for layer, route in whole.routes.items():
        actual[f"router_logits.{layer}"], actual[f"selected.{layer}"] = route
    close(actual, expected, TOLERANCE)
