"""The SwiGLU that every token runs."""

from typing import TYPE_CHECKING, Any

from bypath.backends.cpu.ffn.base import PROJECTIONS, Ffn, FfnState
from bypath.spec import FfnSpec

if TYPE_CHECKING:
    from torch import Tensor

    from bypath.backends.cpu.layout import Layout
    from bypath.backends.cpu.pack import Packer


class Dense(Ffn):
    def __init__(self, layout: "Layout", spec: FfnSpec) -> None:
        self.swiglu = layout.place_swiglu(spec.width)
        self.gate = layout.floats(layout.width * spec.router_rows)
        self.decode_bytes, self.operand_bytes = self.swiglu.size, self.swiglu.operand_bytes

    def pack(self, packer: "Packer", prefix: str, gain: "Tensor") -> None:
        packer.put_swiglu(self.swiglu, [packer.read_matrix(f"{prefix}mlp.{name}.weight") for name in PROJECTIONS], gain)
        if self.gate.length:
            packer.put_floats(self.gate, packer.read(f"{prefix}mlp.router.weight"))

    def fields(self) -> dict[str, Any]:
        return {
            "has_dense": True,
            "dense": self.swiglu,
            "has_dense_gate": self.gate.length > 0,
            "dense_gate": self.gate,
        }


FFN, STATE = Dense, FfnState
