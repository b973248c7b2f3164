"""Rotary position embeddings: their settings, and the frequencies that follow."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bypath.errors import UsageError, check_choice, check_number

# What each type needs beside rope_theta, in the order of RopeSpec's fields.
SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class RopeSpec:
    kind: str
    theta: float
    factor: float = 1.0
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0
    original_context: float = 8192

    @classmethod
    def from_parameters(cls, rope: dict[str, Any]) -> Self:
        check_choice("rope_type", kind := rope.get("rope_type"), SCALINGS)
        check_choice("partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1])
        names = ("rope_theta", *SCALINGS[str(kind)])
        for name in names:
            check_number(name, rope.get(name), positive=True)
        return cls(str(kind), *(rope[name] for name in names))

    def frequencies(self, head_dim: int) -> np.ndarray:
        """[head_dim / 2] radians a position. Each step rounds to float32, as in transformers."""
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
        plain = 1 / (float(np.float32(self.theta)) ** exponents.astype(np.float64)).astype(np.float32)
        if self.kind != "llama3":
            return plain / self.factor
        low, high, wavelengths = self.low_frequency_factor, self.high_frequency_factor, 1 / plain * (2 * math.pi)
        kept = ((1 / wavelengths * self.original_context - low) / (high - low or 1e-9)).clip(0, 1)
        return (1 - kept) * plain / self.factor + kept * plain


def rope_parameters(settings: dict[str, Any]) -> dict[str, Any]:
    """From any of the spellings in a config.json to that of transformers 5."""
    stored = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(stored, dict):
        raise UsageError('rope_parameters must be an object, such as {"rope_theta": 10000}.')
    rope = {"rope_type": stored.get("type", "default"), "rope_theta": settings.get("rope_theta", 10000.0)} | stored
    if settings.get("partial_rotary_factor") is not None:
        rope.setdefault("partial_rotary_factor", settings["partial_rotary_factor"])
    if rope["rope_type"] == "llama3":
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
