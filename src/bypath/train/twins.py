"""The twins of a comparison: one dense shape, each routing on top of it, and a dense control as cheap as `depth`."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from bypath.config import BypathConfig
from bypath.errors import UsageError, check_choice
from bypath.evaluate.verdict import CONTROLS
from bypath.train.recipes import ROUTINGS, added_routing, model_config, model_fields, resolve, routing_fields
from bypath.train.settings import BUDGETS, Settings, parse_value

TWINS = (*ROUTINGS, "control")
USUAL_TWINS = ("dense", "control", "depth", "experts")
MINUTES = 6.0
# The field that turns a routing on, and how the names of its settings start.
OWN_KEYS = {
    "depth_layers": ("depth_",),
    "num_experts": ("num_experts", "experts_per_plan", "whole_experts", "expert_", "plan", "balance_", "z_loss"),
    "num_token_experts": (
        *("num_token_experts", "experts_per_token", "token_expert_"),
        *("normalise_top_k", "shared_expert_", "balance_bias_rate"),
    ),
}
ROUTING_KEYS = tuple(chain.from_iterable(OWN_KEYS.values()))
WIDTH_STEP = 16
SHARED_KEYS = ("data", "columns", "held_out_share", "hub_characters", "seed")  # twins must agree on these


def twin_settings(names: Sequence[str], shared: Settings) -> dict[str, Settings]:
    """`dense` always comes, and first. A setting of one routing reaches only the twins that have that routing."""
    return _started_alike(_twins(names, shared))


def _started_alike(twins: dict[str, Settings]) -> dict[str, Settings]:
    """`copying_start` is worth more than any routing, so all have it or none does. A mistake in any twin shows here."""
    defaults = [resolve(each, model_config(each)).copying_start for each in twins.values()]
    if all(has_it or each.copying_start is False for has_it, each in zip(defaults, twins.values())):
        return twins
    return {name: replace(each, copying_start=False) for name, each in twins.items()}


def _twins(names: Sequence[str], shared: Settings) -> dict[str, Settings]:
    for name in names:
        check_choice("--twin", name, TWINS)
    if shared.routing or shared.lora:
        raise UsageError("compare trains whole models, and sets each one's routing. Choose them with --twin.")
    if all(getattr(shared, budget) is None for budget in BUDGETS):
        shared = replace(shared, minutes=MINUTES)
    shared = replace(shared, conversations=bool(shared.conversations))  # twins are scored on every token
    plain = {key: value for key, value in shared.model.items() if not key.startswith(ROUTING_KEYS)}
    dense = model_config(replace(shared, routing="dense", model=plain))
    unbranched = replace(shared, dense_share=None, own_rate=None, own_period=None)

    def routed(routing: str) -> Settings:
        if shared.start_from:
            fields = added_routing(replace(shared, routing=routing), dense)
        else:
            fields = routing_fields(routing, dense, shared.model)
        own = tuple(start for field, starts in OWN_KEYS.items() if field in fields for start in starts)
        given = {key: value for key, value in shared.model.items() if key.startswith(own)}
        # The twins' FFNs cost the same, so a width that was given is shared out as the recipe says.
        model = plain | (fields if fields.keys() & plain else {}) | given
        return replace(shared if "planner" in fields else unbranched, routing=routing, model=model)

    def controls() -> dict[str, Settings]:
        depth = model_config(routed("depth"))
        row_length = resolve(shared, dense).row_length
        assert row_length
        flops = depth.spec().flops_per_token(row_length, depth.depth_capacity)
        shapes = _without_layers(depth) if shared.start_from else dense_of_cost(dense, flops, row_length)
        return {
            name: replace(unbranched, routing="dense", model=plain | shape) for name, shape in zip(CONTROLS, shapes)
        }

    twins = dict[str, Settings]()
    for name in ("dense", *(names or USUAL_TWINS)):
        twins |= controls() if name == "control" else {name: routed(name)}
    return twins


def swept_twins(names: Sequence[str], shared: Settings, sweep: str) -> dict[str, Settings]:
    """A twin for each value of `KEY=A,B,C`, in place of each twin that the key reaches. Plain `dense` stays."""
    key, _, listed = (part.strip() for part in sweep.partition("="))
    values = [value.strip() for value in re.split(r",(?![^\[]*\])", listed) if value.strip()]  # a list is one value
    if not values:
        raise UsageError(f"--sweep takes KEY=A,B,C, not {sweep!r}.")
    if key in SHARED_KEYS:
        raise UsageError(f"Twins share their {key}, so --sweep cannot change it.")
    plain = _twins(names, shared)
    others = {name: value for name, value in shared.flat().items() if key not in BUDGETS or name not in BUDGETS}
    variants = {value: _twins(names, Settings.from_flat(others | {key: parse_value(value)})) for value in values}
    twins = {"dense": plain["dense"]}
    for name, settings in plain.items():
        own = {value: variant[name] for value, variant in variants.items() if name in variant}
        if any(each.flat() != settings.flat() for each in own.values()):
            twins |= {f"{name} {key}={value}": each for value, each in own.items()}
        else:
            twins[name] = settings
    if twins.keys() == plain.keys():
        raise UsageError(f"{key} changes none of these twins: {', '.join(plain)}. Add one that has it with --twin.")
    return _started_alike(twins)


def dense_of_cost(dense: BypathConfig, flops: float, row_length: int) -> list[dict[str, Any]]:
    """The two numbers of layers on either side of `flops` a token, the nearer first, with FFNs that close the gap."""

    def cost(layers: int, width: int = dense.intermediate_size) -> float:
        config = BypathConfig(**model_fields(dense) | {"num_hidden_layers": layers, "intermediate_size": width})
        return config.spec().flops_per_token(row_length, 1)

    def shape(layers: int) -> dict[str, Any]:
        steps = (flops - cost(layers, 0)) / (cost(layers, WIDTH_STEP) - cost(layers, 0))
        return {"num_hidden_layers": layers, "intermediate_size": WIDTH_STEP * max(1, round(steps))}

    nearest, *other = _either_side(max(1, 1 + (flops - cost(1)) / (cost(2) - cost(1))))
    # One layer cannot have the copying start, and would take it from every twin.
    return [
        shape(nearest),
        *(shape(each) for each in other if min(each, nearest) > 1 and cost(each, WIDTH_STEP) <= flops),
    ]


def _without_layers(depth: BypathConfig) -> list[dict[str, Any]]:
    """A trained model cannot change its width. So it keeps, evenly spread, the share of the routed layers that runs."""
    routed = depth.depth_layers or []
    counts = _either_side(len(routed) * depth.depth_capacity)
    kept = ({routed[int((at + 0.5) * len(routed) / count)] for at in range(count)} for count in counts)
    return [{"dropped_layers": sorted({*routed} - each)} for each in kept]


def _either_side(number: float) -> list[int]:
    return sorted({math.floor(number), math.ceil(number)}, key=lambda whole: abs(whole - number))
