"""Where everything lies in a packed model. That follows from the spec and the format, so the file does not store it.

What every token may need comes first, and is memory-mapped. The experts follow, each one aligned run of bytes, which
the expert cache reads whole. An expert that is a whole model holds all the matrices, and leaves only vectors mapped.
"""

from typing import Any

from bypath.backends.cpu.ffn import ffn_module
from bypath.backends.cpu.ffn.base import Ffn
from bypath.backends.cpu.ffn.sequence_moe import place_planner
from bypath.backends.cpu.kernels import jobs
from bypath.backends.cpu.mixer import place_mixer
from bypath.backends.cpu.placement import Placer, reader_format
from bypath.backends.cpu.sizes import DISK_BLOCK, round_up
from bypath.spec import QUANTILES, LayerSpec, ModelSpec
from bypath.tensors import EMBEDDING, HEAD

# Raise it with any change to the bytes that a model packs to, an importer's included.
# tests/backends/test_layout.py holds those of this version.
LAYOUT_VERSION = 2
VECTORS = {  # from the fields of structs.Layer to tensors that a layer may have
    "depth_router": "router.weight",
    "input_gain": "input_layernorm.weight",
    "ffn_gain": "post_attention_layernorm.weight",
    "bypass_bias": "bypass.bias",
}


class Layout(Placer):
    def __init__(self, spec: ModelSpec, weights: str, stored: dict[str, str], in_place: bool = False) -> None:
        """A model `in_place` runs from a GGUF file, and leaves an embedding that is not also the head there."""
        super().__init__(spec, weights, stored)
        self.in_place = in_place
        self.layers: list[LayerLayout] = []
        for index, layer in enumerate(spec.layers):
            self.layer = index
            self.layers.append(LayerLayout(self, layer))
        self.final_gain = self.floats(self.width)
        usual = self.format.name if self.format.is_fit_for_head else self.format.fine
        self.head = self.place(EMBEDDING if spec.tied else HEAD, spec.vocab, spec.hidden, usual=usual)
        self.embedding = self.head if spec.tied else None
        if not spec.tied and not in_place:
            self.embedding = self.place(EMBEDDING, spec.vocab, spec.hidden, usual=usual)
        if spec.planned_experts:
            place_planner(self)
        if spec.whole_experts:
            self.layer = 0
            self.add_bank(spec.whole_experts, self.matrices)
        self.resident_bytes = round_up(self.size, DISK_BLOCK)
        self.size = self.expert_offset(self.expert_count)
        self.mixers = {index: layer.mixer for index, layer in enumerate(self.layers) if layer.mixer}
        self.shared_jobs = {*jobs.EVERY_MODELS, *(job for layer in self.layers for job in layer.jobs)}
        self.jobs = self.shared_jobs | {job for mixer in self.mixers.values() for job in mixer.jobs}


class LayerLayout:
    def __init__(self, placer: Placer, layer: LayerSpec) -> None:
        self.spec, present = layer, not layer.dropped
        self.threshold, self.quantiles = placer.floats(1), placer.floats(QUANTILES)
        self.vectors = {field: placer.floats(placer.width) for field in VECTORS}
        self.mixer = place_mixer(placer, layer.mixer) if present else None
        self.ffns: dict[str, Ffn] = {ffn.kind: ffn_module(ffn.kind).FFN(placer, ffn) for ffn in layer.ffns if present}
        readers = [matrix for ffn in self.ffns.values() for matrix in (ffn.swiglu.gate, ffn.swiglu.up)]
        self.ffn_format = reader_format(readers) if readers else placer.used(placer.format.name)
        self.bypass = placer.matrices.row_table(placer.used(placer.format.fine), layer.bypass_rank, placer.spec.hidden)
        self.jobs = [job for ffn in self.ffns.values() for job in ffn.jobs] + [jobs.bypass] * bool(layer.bypass_rank)

    @property
    def decode_bytes(self) -> int:
        """What a decoding token reads if it runs the block."""
        return sum(part.decode_bytes for part in (self.mixer, *self.ffns.values()) if part)

    def fields(self) -> dict[str, Any]:
        """Of structs.Layer, but for the mixer's."""
        fields: dict[str, Any] = {"bypass": self.bypass, "ffn_reader": self.ffn_format, **self.vectors}
        for ffn in self.ffns.values():
            if taken := fields.keys() & ffn.fields().keys():
                raise ValueError(f"Two FFNs of a layer fill {sorted(taken)}. One needs its own in structs.Layer.")
            fields |= ffn.fields()
        return fields | {"routed": self.spec.routed, "dropped": self.spec.dropped}
