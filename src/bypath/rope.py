"""Rotary position embeddings: their settings, and the frequencies that follow."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bypath.errors import UsageError, check_choice, check_number

# What each type needs beside rope_theta, in the order of RopeSpec's fields.
SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "beta_slow", "beta_fast", "original_max_position_embeddings"),
}
OPTIONAL = {"proportional": {"factor": 1.0}, "yarn": {"beta_slow": 1.0, "beta_fast": 32.0}}


@dataclass(frozen=True)
class RopeSpec:
    kind: str
    theta: float
    factor: float = 1.0
    # A pair that turns less often than the first within the original context is slowed by `factor`. One that turns
    # more often than the second is left alone.
    low_turns: float = 1.0
    high_turns: float = 4.0
    original_context: float = 8192
    share: float = 1.0  # of a head's features, that rotate
    truncates: bool = True  # whether YaRN's blend starts and ends at whole pairs
    magnitude: float = 1.0  # YaRN's attention factor, on the features that rotate

    @classmethod
    def from_parameters(cls, rope: dict[str, Any]) -> Self:
        check_choice("rope_type", kind := rope.get("rope_type"), SCALINGS)
        rope = OPTIONAL.get(str(kind), {}) | {name: value for name, value in rope.items() if value is not None}
        names = ("rope_theta", *SCALINGS[str(kind)])
        for name in names:
            check_number(name, rope.get(name), positive=True)
        check_number("partial_rotary_factor", share := rope.get("partial_rotary_factor", 1.0), positive=True, most=1)
        plain = replace(cls(str(kind), *(rope[name] for name in names)), share=share)
        return replace(plain, truncates=bool(rope.get("truncate", True)), magnitude=_magnitude(rope))

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Radians a position, for each pair of a head's first features. Steps round to float32, as in transformers."""
        size = head_dim if self.kind == "proportional" else int(head_dim * self.share)
        exponents = np.arange(0, size, 2, dtype=np.float32) / size
        plain = 1 / (float(np.float32(self.theta)) ** exponents.astype(np.float64)).astype(np.float32)
        if self.kind == "proportional":  # its pairs span the whole head, and the slower ones stand still
            plain[int(self.share * head_dim // 2) :] = 0
        if self.kind == "llama3":
            turns = 1 / (1 / plain * (2 * math.pi)) * self.original_context
            kept = ((turns - self.low_turns) / (self.high_turns - self.low_turns or 1e-9)).clip(0, 1)
        elif self.kind == "yarn":
            first, last = self._blended_pairs(size)
            kept = 1 - ((np.arange(len(plain), dtype=np.float32) - first) / (last - first or 1e-3)).clip(0, 1)
        else:
            return plain / self.factor
        return (1 - kept) * plain / self.factor + kept * plain

    def _blended_pairs(self, size: int) -> tuple[float, float]:
        first, last = (
            size * math.log(self.original_context / (turns * 2 * math.pi)) / (2 * math.log(self.theta) or 1e-9)
            for turns in (self.high_turns, self.low_turns)
        )
        first, last = (math.floor(first), math.ceil(last)) if self.truncates else (first, last)
        return max(first, 0), min(last, size - 1)


def _magnitude(rope: dict[str, Any]) -> float:
    if rope["rope_type"] != "yarn":
        return 1.0
    for name in rope.keys() & {"attention_factor", "mscale", "mscale_all_dim"}:
        check_number(name, rope[name], positive=name == "attention_factor")
    weights = (rope["mscale"], rope["mscale_all_dim"]) if rope.get("mscale") and rope.get("mscale_all_dim") else (1, 0)
    own, shared = (1 + 0.1 * weight * math.log(max(rope["factor"], 1)) for weight in weights)
    return rope.get("attention_factor", own / shared)


def rope_parameters(settings: dict[str, Any]) -> dict[str, Any]:
    """From any of the spellings in a config.json to that of transformers 5."""
    stored = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(stored, dict):
        raise UsageError('rope_parameters must be an object, such as {"rope_theta": 10000}.')
    rope = {"rope_type": stored.get("type", "default"), "rope_theta": settings.get("rope_theta", 10000.0)} | stored
    if settings.get("partial_rotary_factor") is not None:
        rope.setdefault("partial_rotary_factor", settings["partial_rotary_factor"])
    if rope["rope_type"] in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", settings.get("max_position_embeddings"))
    if rope["rope_type"] == "dynamic":  # it changes the frequencies only past max_position_embeddings, our limit
        rope["rope_type"] = "default"
        rope = {name: value for name, value in rope.items() if name not in ("type", "factor")}
    return rope


def pairs_to_halves(rows: Any, head_dim: int) -> Any:
    """Reorder the rows of a model that rotates features (2j, 2j + 1). We rotate (j, j + head_dim / 2)."""
    return rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def halves_to_pairs(rows: Any, head_dim: int) -> Any:
    return rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
