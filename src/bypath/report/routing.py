"""A trace of the routers as a page."""

import codecs
from collections.abc import Sequence
from typing import Any, NamedTuple

from bypath.report.pages import render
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
        depths=range(least, least + len(spec.routed_layers) + 1),
        costs=costs(figures),
        loads=figures["expert_loads"],
        bytes_read=figures["expert_bytes_read"],
        prompts=prompts,
        weights=[dict(zip(plan["experts"], plan["weights"])) for plan in plans],
        overlaps=[_overlap(plan["neurons"], plans[0]["neurons"]) for plan in plans],
    )


def costs(figures: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """What was used, and what the dense twin would use."""
    return {label: (figures[ours], figures[twin]) for label, (ours, twin) in COSTS.items()}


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
