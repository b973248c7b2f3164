"""Where everything lies in a packed model. That follows from the spec and the format, so the file does not store it.

What every token may need comes first, and is memory-mapped. The experts follow, each one aligned run of bytes, which
the expert cache reads whole. An expert that is a whole model holds all the matrices, and leaves only vectors mapped.
"""

import math
from typing import Any, NamedTuple

from bypath.backends.cpu.ffn import ffn_module
from bypath.backends.cpu.ffn.base import Ffn
from bypath.backends.cpu.ffn.sequence_moe import place_planner
from bypath.backends.cpu.kernels import adapters, block_end, jobs
from bypath.backends.cpu.layer_inputs import LayerInputs
from bypath.backends.cpu.mixer import place_mixer
from bypath.backends.cpu.placement import Placer, Projection, reader_format
from bypath.backends.cpu.sizes import BLOCK, DISK_BLOCK, round_up
from bypath.spec import QUANTILES, ActivationSpec, LayerSpec, ModelSpec
from bypath.tensors import EMBEDDING, HEAD

# Raise it with any change to the bytes that a model packs to, an importer's included.
# tests/backends/test_layout.py holds those of this version.
LAYOUT_VERSION = 3
VECTORS = {  # from the fields of structs.Layer to tensors that a layer may have
    "depth_router": "router.weight",
    "input_gain": "input_layernorm.weight",
    "ffn_gain": "post_attention_layernorm.weight",
    "bypass_bias": "bypass.bias",
}
OUTPUT_VECTORS = {  # likewise, if it has output norms
    "mixer_output_gain": "mixer_output_norm.weight",
    "ffn_output_gain": "ffn_output_norm.weight",
    "layer_input_gain": "layer_input.norm.weight",
}
GELU_SLOPE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # 1 + tanh(x) is 2 sigmoid(2 x)


class AdapterNeeds(NamedTuple):
    registered: int = 0
    rank: int = 0  # the highest
    nbytes: int = 0  # of the largest, once it is packed
    loading_bytes: int = 0


class Layout(Placer):
    adapters = AdapterNeeds()  # no part of the packed file

    def __init__(self, spec: ModelSpec, weights: str, stored: dict[str, str], in_place: bool = False) -> None:
        super().__init__(spec, weights, stored, in_place)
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
        self.layer_inputs = LayerInputs(self) if spec.layer_input_size else None
        if spec.planned_experts:
            place_planner(self)
        if spec.whole_experts:
            self.layer = 0
            self.add_bank(spec.whole_experts, self.matrices)
        self.resident_bytes = round_up(self.size, DISK_BLOCK)
        self.table_offset = self.expert_offset(self.expert_count)  # of the per-layer embeddings
        self.size = self.table_offset + (self.layer_inputs.table_bytes if self.layer_inputs else 0)
        self.mixers = {index: layer.mixer for index, layer in enumerate(self.layers) if layer.mixer}
        self.shared_jobs = {*jobs.EVERY_MODELS, *(job for layer in self.layers for job in layer.jobs)}
        self.shared_jobs |= {block_end.cap_logits} if spec.logit_cap else set()
        self.jobs = self.shared_jobs | {job for mixer in self.mixers.values() for job in mixer.jobs}

    def add_adapters(self, needs: AdapterNeeds) -> None:
        self.adapters = needs
        self.shared_jobs.update(adapters.JOBS)
        self.jobs.update(adapters.JOBS)


class LayerLayout:
    def __init__(self, placer: Placer, layer: LayerSpec) -> None:
        self.spec, present = layer, not layer.dropped
        self.threshold, self.quantiles = placer.floats(1), placer.floats(QUANTILES)
        self.vector_names = VECTORS | (OUTPUT_VECTORS if layer.output_norms else {})
        self.vectors = {field: placer.floats(placer.width) for field in self.vector_names}
        self.output_scale = placer.floats(1)
        self.mixer = place_mixer(placer, layer.mixer) if present else None
        self.ffns: dict[str, Ffn] = {ffn.kind: ffn_module(ffn.kind).FFN(placer, ffn) for ffn in layer.ffns if present}
        readers = [matrix for ffn in self.ffns.values() if not ffn.has_own_input for matrix in ffn.swiglu[:2]]
        self.ffn_format = reader_format(readers) if readers else placer.used(placer.format.name)
        self.bypass = placer.matrices.row_table(placer.used(placer.format.fine), layer.bypass_rank, placer.spec.hidden)
        self.jobs = [job for ffn in self.ffns.values() for job in ffn.jobs] + [jobs.bypass] * bool(layer.bypass_rank)
        self.jobs += block_end.NORM_JOBS if layer.output_norms else ()
        self.input_projections: dict[str, Projection] = {}
        if size := round_up(layer.input_size, BLOCK):
            fine, self.jobs = placer.format.fine, [*self.jobs, *block_end.LAYER_INPUT_JOBS]
            self.input_projections = {
                "layer_input_in": placer.projection({"layer_input.in_proj": size}, placer.width, usual=fine),
                "layer_input_out": placer.projection({"layer_input.out_proj": placer.width}, size, usual=fine),
            }

    @property
    def decode_bytes(self) -> int:
        """What a decoding token reads if it runs the block."""
        inputs = sum(each.matrices[0].size for each in self.input_projections.values())
        return inputs + sum(part.decode_bytes for part in (self.mixer, *self.ffns.values()) if part)

    def fields(self) -> dict[str, Any]:
        """Of structs.Layer, but for the mixer's."""
        fields: dict[str, Any] = {"bypass": self.bypass, "ffn_reader": self.ffn_format, **self.vectors}
        for ffn in self.ffns.values():
            if taken := fields.keys() & ffn.fields().keys():
                raise ValueError(f"Two FFNs of a layer fill {sorted(taken)}. One needs its own in structs.Layer.")
            fields |= ffn.fields()
        return fields | {
            **{
                "routed": self.spec.routed,
                "dropped": self.spec.dropped,
                "activation": _activation(self.spec.activation),
            },
            **{"has_output_norms": self.spec.output_norms, "output_scale": self.output_scale},
            **{"has_layer_input": bool(self.input_projections), **self.input_projections},
        }


def _activation(spec: ActivationSpec) -> dict[str, float]:
    """Of structs.Activation."""
    if spec.kind == "gelu":
        return {"slope": GELU_SLOPE, "cubic": GELU_SLOPE * GELU_CUBIC, "limit": math.inf}
    return {"slope": spec.slope, "limit": spec.limit, "up_offset": spec.kind == "clamped"}
