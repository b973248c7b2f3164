"""The SwiGLU that every token runs."""

from typing import Any

import numpy as np

from bypath.backends.cpu.ffn.base import Ffn, FfnState
from bypath.backends.cpu.placement import Matrix, Placer
from bypath.backends.cpu.writer import Writer
from bypath.spec import FfnSpec


class Dense(Ffn):
    def __init__(self, placer: Placer, spec: FfnSpec) -> None:
        self.swiglu = placer.swiglu(spec)
        self.gate = placer.floats(placer.width if spec.router else 0)
        as_matrix = Matrix(placer.format, self.gate.offset, 1, placer.width, placer.in_layer("mlp.router.weight"))
        self.gate_number = placer.numbered(as_matrix).number if spec.router else 0
        self.output_gain = placer.floats(placer.width * spec.own_norms)
        self.decode_bytes, self.operand_bytes = self.swiglu.size, self.swiglu.operand_bytes

    def pack(self, writer: Writer, prefix: str, gain: np.ndarray) -> None:
        writer.put_swiglu(self.swiglu, gain)
        writer.put_if_stored(self.output_gain, f"{prefix}mlp.output_norm.weight")
        if self.gate.length:
            writer.put_floats(self.gate, writer.read(f"{prefix}mlp.router.weight"))

    def fields(self) -> dict[str, Any]:
        return {
            "has_dense": True,
            "dense": self.swiglu,
            "has_dense_gate": self.gate.length > 0,
            "dense_gate": self.gate,
            "dense_gate_number": self.gate_number,
            "dense_output_gain": self.output_gain,
        }


FFN, STATE = Dense, FfnState
