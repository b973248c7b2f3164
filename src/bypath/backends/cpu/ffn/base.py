"""What a kind of FFN must say to this backend."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from bypath.backends.cpu.placement import Placer, Region, Swiglu
from bypath.backends.cpu.writer import Writer
from bypath.spec import FfnSpec, ModelSpec

Tables = dict[str, np.ndarray]  # the values of `Placer.tables`


class Ffn:
    """Built as `(placer, spec)`, when it takes its room in the layout."""

    jobs: tuple[Callable[..., None], ...] = ()  # those of kernels/jobs.py that only this kind needs
    swiglu: Swiglu
    has_own_input = False  # otherwise it shares the operands of the layer's other FFNs
    decode_bytes: int  # what a decoding token reads of it
    operand_bytes: int  # the working memory that it needs for each token

    def pack(self, writer: Writer, prefix: str, gain: np.ndarray) -> None:
        """`prefix` starts the names of the layer's tensors, and `gain` is that of the norm before the FFN."""
        raise NotImplementedError

    def fields(self) -> dict[str, Any]:
        """Its part of structs.Layer."""
        raise NotImplementedError


class FfnState:
    """The defaults are for a kind that keeps nothing."""

    def __init__(self, spec: ModelSpec, tables: Tables, prompt: list[int], capacity: int, stickiness: float) -> None:
        """`capacity` is the most tokens that the sequence will run."""

    def fields(self) -> dict[str, Any]:
        """Its part of structs.Sequence."""
        return {}

    def reusable(self, source: Self, tokens: int) -> int:
        """Of the first `tokens` that `source` ran, how many would have left exactly the same here."""
        return tokens

    def copy(self, source: Self, tokens: int) -> None:
        """Start as if this had run them."""

    def truncate(self, tokens: int) -> None:
        """Forget all later tokens."""

    def arrays(self, tokens: int) -> list[np.ndarray]:
        """What it holds after so many, and does not follow from the prompt."""
        return []


class ExpertFfn(Ffn):
    """A bank of experts, which lie in the expert cache's part of the file."""

    def __init__(self, placer: Placer, spec: FfnSpec) -> None:
        self.spec, self.swiglu = spec, placer.swiglu(spec, slot := Region())
        self.first = placer.add_bank(spec.experts, slot, self.swiglu).first
        self.decode_bytes, self.operand_bytes = spec.top_k * self.swiglu.size, spec.top_k * self.swiglu.operand_bytes

    def pack(self, writer: Writer, prefix: str, gain: np.ndarray) -> None:
        for expert in range(0 if writer.placer.in_place else self.spec.experts):
            writer.put_swiglu(self.swiglu, gain, expert, writer.placer.expert_offset(self.first + expert))

    def fields(self) -> dict[str, Any]:
        return {
            "experts": self.spec.experts,
            "top_k": self.spec.top_k,
            "expert": self.swiglu,
            "first_expert": self.first,
            "expert_scales": np.ones(self.spec.experts, np.float32),
        }
