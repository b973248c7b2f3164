"""What a kind of FFN must say to this backend."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from bypath.spec import FfnSpec

if TYPE_CHECKING:
    from torch import Tensor

    from bypath.backends.cpu.layout import Layout
    from bypath.backends.cpu.pack import Packer
    from bypath.backends.cpu.store import PackedModel

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Ffn:
    """Built as `(layout, spec)`, when it takes its room in the layout."""

    jobs: tuple[Callable[..., None], ...] = ()  # those of kernels/jobs.py that only this kind needs
    decode_bytes: int  # what a decoding token reads of it
    operand_bytes: int  # the working memory that it needs for each token

    def pack(self, packer: "Packer", prefix: str, gain: "Tensor") -> None:
        """`prefix` starts the names of the layer's tensors, and `gain` is that of the norm before the FFN."""
        raise NotImplementedError

    def fields(self) -> dict[str, Any]:
        """Its part of structs.Layer."""
        raise NotImplementedError


class FfnState:
    """The defaults are for a kind that keeps nothing."""

    boundary: int | None = None  # see engine.backend.SequenceState

    def __init__(self, model: "PackedModel", prompt: list[int], capacity: int, stickiness: float) -> None:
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


class ExpertFfn(Ffn):
    """A bank of experts, which lie in the expert cache's part of the file."""

    attribute: str  # the torch module's

    def __init__(self, layout: "Layout", spec: FfnSpec) -> None:
        self.spec = spec
        self.first, self.expert = layout.add_experts(spec)
        self.decode_bytes, self.operand_bytes = spec.top_k * self.expert.size, spec.top_k * self.expert.operand_bytes

    def pack(self, packer: "Packer", prefix: str, gain: "Tensor") -> None:
        for expert in range(self.spec.experts):
            matrices = [packer.read_matrix(f"{prefix}{self.attribute}.{name}", expert) for name in PROJECTIONS]
            packer.put_swiglu(self.expert, matrices, gain, packer.layout.expert_offset(self.first + expert))

    def fields(self) -> dict[str, Any]:
        return {
            "experts": self.spec.experts,
            "top_k": self.spec.top_k,
            "expert": self.expert,
            "first_expert": self.first,
        }
