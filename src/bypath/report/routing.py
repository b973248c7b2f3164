"""A trace of the routers as a page."""

import codecs
from collections.abc import Sequence
from typing import Any, NamedTuple

from bypath.report.pages import render
from bypath.report.plots import brief
from bypath.spec import ModelSpec

COSTS = {  # the keys of each figure, and of the dense twin's
    "Parameters a token uses": ("parameters", "twin_parameters"),
    "FLOPs": ("flops", "twin_flops"),
    "KV cache bytes": ("cache_bytes", "dense_cache_bytes"),
}


class Token(NamedTuple):
    position: int
    text: str  # the characters that it completes
    name: str  # its own bytes, with nothing invisible
    depth: int


def page(figures: dict[str, Any], spec: ModelSpec, spellings: Sequence[bytes], name: str, prompts: list[str]) -> str:
    """`prompts` has the text behind each of the plans."""
    least = sum(not layer.routed and not layer.dropped for layer in spec.layers)
    plans = figures["plans"]
    return render(
        "routing.html",
        name=name,
        spec=spec,
        tokens=_tokens(figures, spellings),
        prompt_tokens=figures["prompt_tokens"],
        layers=figures["layers"],
        used=[len({expert for chosen in layer["experts"] or () for expert in chosen}) for layer in figures["layers"]],
        depths=range(least, least + len(spec.routed_layers) + 1),
        costs=costs(figures),
        finding=_finding(figures, spec),
        prompts=prompts,
        weights=[dict(zip(plan["experts"], plan["weights"])) for plan in plans],
        plans=plans,
        shared_experts=[_overlap(plans[0]["token_experts"], plan["token_experts"]) for plan in plans],
        overlaps=[_overlap(plan["neurons"], plans[0]["neurons"]) for plan in plans],
    )


def costs(figures: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """What was used, and what the dense twin would use."""
    return {label: (figures[ours], figures[twin]) for label, (ours, twin) in COSTS.items()}


def _finding(figures: dict[str, Any], spec: ModelSpec) -> str:
    """One sentence: what ran, and what it cost."""
    tokens, layers = len(figures["token_ids"]), len(spec.layers)
    depth = sum(sum(layer["ran"]) for layer in figures["layers"]) / tokens
    ran = [f"all {layers} layers" if depth == layers else f"{depth:.1f} of {layers} layers on average"]
    if experts := spec.experts("token_moe"):
        ran.append(f"its own {spec.top_k('token_moe')} of a layer's {experts} experts")
    if experts := spec.planned_experts:
        ran.append(f"the plan's {spec.experts_per_plan} of {experts} experts")
    if spec.ffns("neuron_pool"):
        ran.append("after the prompt only the plan's neurons")
    cost = f"{figures['flops'] / figures['twin_flops']:.0%} of the dense twin's FLOPs"
    if loads := figures["expert_loads"]:
        cost += f" and {loads:,} reads of an expert from disk ({brief(figures['expert_bytes_read'])}B)"
    return f"A token ran {' and '.join(ran)}, and these {tokens:,} tokens took {cost}."


def _tokens(figures: dict[str, Any], spellings: Sequence[bytes]) -> list[Token]:
    decoder, tokens = codecs.getincrementaldecoder("utf-8")("replace"), []
    for position, token in enumerate(figures["token_ids"]):
        spelling = spellings[token] if token < len(spellings) else b""  # an embedding may have spare rows
        name = "".join(map(_visible, spelling.decode(errors="backslashreplace")))
        depth = sum(layer["ran"][position] for layer in figures["layers"])
        tokens.append(Token(position, decoder.decode(spelling), name, depth))
    return tokens


def _visible(character: str) -> str:
    return "·" if character == " " else character if character.isprintable() else repr(character)[1:-1]


def _overlap(neurons: list[list[int]], first: list[list[int]]) -> float:
    return sum(len(set(ours) & set(theirs)) for ours, theirs in zip(neurons, first)) / max(1, sum(map(len, first)))
