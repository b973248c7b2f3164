"""A trace of the routers as a page, and the sentences that open it and the chat page's routing view."""

import codecs
from collections.abc import Sequence
from typing import Any, NamedTuple

from bypath.machine import in_units
from bypath.report.pages import render
from bypath.spec import ModelSpec

TWIN_COSTS = {  # the keys of each figure, and of the dense twin's
    "Parameters a token runs": ("parameters", "twin_parameters"),
    "FLOPs": ("flops", "twin_flops"),
    "KV cache bytes": ("cache_bytes", "dense_cache_bytes"),
}
SAME_SHARE = 0.005  # a cost this close to the twin's would be shown as 100% of it
TERMS = {
    "Token": "A word or a piece of one. A model reads and writes one token at a time.",
    "Layer": "One of the steps that a token passes through, in order.",
    "Parameters": "The numbers that the model learned, also called its weights. Only the matrices that a token is "
    "multiplied by are counted here. The fewer a token runs, the less work it takes.",
    "Router": "A small part of the model that chooses which layers or experts run.",
    "Depth": "How many layers a token ran. It runs a routed layer if the router's score for it is above the layer's "
    "threshold, and skips the layer otherwise.",
    "Expert": "One of several alternative blocks of weights. Only the chosen ones run, so the rest can stay on disk.",
    "Adapter": "A small set of further weights, trained for one task, that is added to the model's own as it runs.",
    "Neuron": "The smallest unit of a layer's feed-forward network. A converted model runs only some of them.",
    "Plan": "The experts or neurons that are chosen once, from the prompt, and kept for the whole answer.",
    "Budget": "The memory that experts may fill. It is a part of the limit on the whole process, which --memory sets. "
    "When it is full, one expert is dropped to make room for the next.",
    "Read": "Loading an expert from disk, because it was not in memory. Some reads are made ahead of time, on a "
    "guess, so an expert may be read and never run.",
    "First load": "The first read of an expert. No expert is in memory at the start, so a larger budget does not "
    "avoid these.",
    "Miss": "A read of an expert that was in memory earlier, and was dropped. A larger budget means fewer misses.",
    "Dense twin": "The ordinary model to compare with: it runs every layer, and is as wide as the experts that a token "
    "runs here. A converted model's twin is its original.",
    "FLOPs": "The multiplications and additions that the text took.",
    "KV cache": "What the model keeps in memory about earlier tokens. A token adds nothing to a layer that it skips.",
}


class Token(NamedTuple):
    position: int
    text: str  # the characters that it completes
    name: str  # its own bytes, with nothing invisible
    depth: int


def page(figures: dict[str, Any], spec: ModelSpec, spellings: Sequence[bytes], name: str, prompts: list[str]) -> str:
    """`prompts` has the text behind each of the plans."""
    least = sum(not layer.routed and not layer.dropped for layer in spec.layers)
    plans, costs = figures["plans"], twin_costs(figures)
    twin_terms = {term: TERMS[term] for term in ("Dense twin", "FLOPs", "KV cache") if costs}
    return render(
        "routing.html",
        name=name,
        spec=spec,
        figures=figures,
        in_units=in_units,
        in_words=_in_words,
        summary=summary(figures, spec),
        terms=terms(figures, spec) | twin_terms,
        tokens=_tokens(figures, spellings),
        prompt_tokens=figures["prompt_tokens"],
        layers=figures["layers"],
        used=[len({expert for chosen in layer["experts"] or () for expert in chosen}) for layer in figures["layers"]],
        first_loads=[_first_loads(layer["loaded"]) for layer in figures["layers"]],
        depths=range(least, least + len(spec.routed_layers) + 1),
        costs=costs,
        prompts=prompts,
        weights=[dict(zip(plan["experts"], plan["weights"])) for plan in plans],
        plans=plans,
        shared_experts=[_overlap(plans[0]["token_experts"], plan["token_experts"]) for plan in plans],
        overlaps=[_overlap(plan["neurons"], plans[0]["neurons"]) for plan in plans],
    )


def twin_costs(figures: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """What was used, and what the dense twin would use. Empty if they are the same, as for most mixtures of experts."""
    costs = {label: (figures[ours], figures[twin]) for label, (ours, twin) in TWIN_COSTS.items()}
    return costs if any(abs(used / twin - 1) > SAME_SHARE for used, twin in costs.values()) else {}


def summary(figures: dict[str, Any], spec: ModelSpec) -> str:
    """Two sentences on what was saved: the parameters that ran, and then memory and reads. Then any adapter."""
    sentences = f"{_parameters_sentence(figures, spec)} {_memory_sentence(figures)}"
    reason = ", which the plan chose from the prompt" * figures["adapter_is_planned"]
    return f"{sentences} The adapter {figures['adapter']} ran beside them{reason}." if figures["adapter"] else sentences


def terms(figures: dict[str, Any], spec: ModelSpec) -> dict[str, str]:
    """The meanings of the terms that this model's summary and routes use."""
    has_plan = spec.planned_experts or spec.ffns("neuron_pool")
    reads_experts = figures["all_expert_bytes"]
    applies = {
        **dict.fromkeys(("Token", "Layer", "Parameters", "Router"), True),
        "Depth": spec.routed_layers,
        "Expert": spec.planned_experts or spec.ffns("token_moe"),
        "Neuron": spec.ffns("neuron_pool"),
        "Adapter": figures["adapter"],
        "Plan": has_plan or figures["adapter_is_planned"],
        **dict.fromkeys(("Budget", "Read"), reads_experts),
        **dict.fromkeys(("First load", "Miss"), reads_experts and "first_loads" in figures),
    }
    return {term: TERMS[term] for term, is_used in applies.items() if is_used}


def _parameters_sentence(figures: dict[str, Any], spec: ModelSpec) -> str:
    ran, stored, reasons = figures["parameters"], figures["stored_parameters"], []
    if spec.routed_layers:
        reasons.append(f"could skip {len(spec.routed_layers)} of the {len(spec.layers)} layers")
    if experts := spec.experts("token_moe"):
        reasons.append(f"used {spec.top_k('token_moe')} of a layer's {experts} experts")
    if experts := spec.planned_experts:
        reasons.append(f"used the plan's {spec.experts_per_plan} of {experts} experts")
    if spec.ffns("neuron_pool"):
        reasons.append("used only the plan's neurons after the prompt")
    if not reasons:
        return f"Every token ran all {_in_words(stored)} parameters that this model stores, since it has no router."
    return (
        f"On average a token ran {_in_words(ran)} of the {_in_words(stored)} parameters that this model stores "
        f"({ran / stored:.0%}), because it {' and '.join(reasons)}."
    )


def _memory_sentence(figures: dict[str, Any]) -> str:
    held, total = in_units(figures["held_weight_bytes"]), in_units(figures["weight_bytes"])
    memory = (
        f"Memory held all {total} of its weights" if held == total else f"Memory held {held} of its {total} of weights"
    )
    if figures["all_expert_bytes"]:
        has_room = figures["expert_budget_bytes"] >= figures["all_expert_bytes"]
        budget = in_units(figures["expert_budget_bytes"])
        memory += ", with room for every expert" if has_room else f", with a budget of {budget} for experts"
    if not (reads := figures["expert_loads"]):
        return f"{memory}, and this text needed no reads from disk."
    sentence = f"{memory}, and this text needed {_counted(reads, 'read', 'reads')} from disk"
    sentence += f" ({in_units(figures['expert_bytes_read'])})"
    # A server does not know which experts its earlier requests loaded, so only a trace tells the two kinds apart.
    if (first := figures.get("first_loads")) is not None:
        sentence += f": {_counted(first, 'first load', 'first loads')} and {_counted(reads - first, 'miss', 'misses')}"
    return f"{sentence}."


def _in_words(number: float) -> str:
    """1334567890 -> 1.33 billion"""
    rounded = float(f"{number:.3g}")
    for size, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if rounded >= size:
            return f"{rounded / size:g} {word}"
    return f"{number:,.0f}"


def _counted(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _first_loads(loaded: list[list[int]]) -> dict[int, int]:
    """For each expert of a layer that was read, the position of its first read."""
    return {expert: position for position, experts in reversed(list(enumerate(loaded))) for expert in experts}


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
