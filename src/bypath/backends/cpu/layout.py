"""Where everything lies in a packed model. That follows from the spec and the format, so the file does not store it.

What every token may need comes first, and is memory-mapped. The experts follow, each one aligned run of bytes, which
the expert cache reads whole. An expert that is a whole model holds all the matrices, and leaves only vectors mapped.
"""

from typing import Any

from bypath.backends.cpu.ffn import ffn_module
from bypath.backends.cpu.ffn.sequence_moe import place_planner
from bypath.backends.cpu.formats import weight_format
from bypath.backends.cpu.formats.base import WeightFormat
from bypath.backends.cpu.kernels import jobs
from bypath.backends.cpu.placement import Floats, Matrix, Region, RowTable, Swiglu
from bypath.backends.cpu.sizes import BLOCK, DISK_BLOCK, round_up
from bypath.spec import QUANTILES, FfnSpec, LayerSpec, ModelSpec


class Layout(Region):
    def __init__(self, spec: ModelSpec, weights: str, roles: dict[str, str]) -> None:
        """`roles` names the format of those matrices that do not take `weights`; see `checkpoint.roles`."""
        super().__init__()
        self.roles = roles
        self._slot = Region()  # of a whole expert
        self.spec, self.format = spec, weight_format(weights)
        self.fine_format = weight_format(self.format.fine)
        self.width = round_up(spec.hidden, BLOCK)
        self.head_dim = round_up(spec.head_dim, BLOCK)
        self.qkv_width = (spec.heads + 2 * spec.kv_heads) * self.head_dim
        self.tables: dict[str, Floats] = {}  # that the FFNs of several layers share
        self.expert_count = self.expert_bytes = 0  # over all layers; of one
        self.row_format = self.format if self.format.row_block_bytes else self.fine_format
        self.layers: list[LayerLayout] = []
        for layer in spec.layers:
            self.layers.append(LayerLayout(self, layer))

        self.frequencies, self.final_gain = self.floats(self.head_dim // 2), self.floats(self.width)
        tables = self.format if self.format.is_fit_for_head else self.fine_format
        head, embedding = (weight_format(roles.get(role, tables.name)) for role in ("head", "embedding"))
        self.head = self.matrix(head, spec.vocab, spec.hidden)
        self.embedding = self.head if spec.tied else self.matrix(embedding, spec.vocab, spec.hidden)
        if spec.whole_experts:
            place_planner(self)
            self.expert_count, self.expert_bytes = spec.whole_experts, round_up(self._slot.size, DISK_BLOCK)
        self.resident_bytes = round_up(self.size, DISK_BLOCK)
        self.size = self.expert_offset(self.expert_count)

    def matrix(self, weights: WeightFormat, rows: int, columns: int) -> Matrix:
        return Region.matrix(self._slot if self.spec.whole_experts else self, weights, rows, columns)

    def row_table(self, weights: WeightFormat, items: int, rows_each: int, columns: int) -> RowTable:
        return Region.row_table(self._slot if self.spec.whole_experts else self, weights, items, rows_each, columns)

    def format_of(self, role: str) -> WeightFormat:
        """In the layer that is being placed."""
        return weight_format(self.roles.get(f"{len(self.layers)}.{role}", self.format.name))

    def place_swiglu(self, width: int, region: Region | None = None) -> Swiglu:
        return (region or self).swiglu(self.format_of("gate_up"), self.format_of("down"), self.spec.hidden, width)

    def add_experts(self, ffn: FfnSpec) -> tuple[int, Swiglu]:
        """Return the index of the first, and where the matrices lie within each."""
        slot, first = Region(), self.expert_count
        swiglu = self.place_swiglu(ffn.width, slot)
        self.expert_count += ffn.experts
        self.expert_bytes = max(self.expert_bytes, round_up(slot.size, DISK_BLOCK))
        return first, swiglu

    def expert_offset(self, index: int) -> int:
        return self.resident_bytes + index * self.expert_bytes

    def ffns(self, kind: str) -> dict[int, Any]:
        """Those that are placed so far, by the index of their layer."""
        return {index: layer.ffns[kind] for index, layer in enumerate(self.layers) if kind in layer.ffns}


class LayerLayout:
    def __init__(self, layout: Layout, layer: LayerSpec) -> None:
        spec, present = layout.spec, not layer.dropped
        self.spec = layer
        self.threshold, self.quantiles = layout.floats(1), layout.floats(QUANTILES)
        widths = dict.fromkeys(("depth_router", "input_gain", "ffn_gain", "output_bias", "bypass_bias"), layout.width)
        widths |= {"qk_gain": (spec.heads + spec.kv_heads) * layout.head_dim, "qkv_bias": layout.qkv_width}
        self.vectors = {name: layout.floats(width) for name, width in widths.items()}  # by field of structs.Layer
        self.qkv = layout.matrix(layout.format_of("qkv"), present * layout.qkv_width, spec.hidden)
        self.output = layout.matrix(layout.format_of("output"), present * layout.width, spec.heads * layout.head_dim)
        self.ffn_format = layout.format_of("gate_up")
        self.ffns = {ffn.kind: ffn_module(ffn.kind).FFN(layout, ffn) for ffn in layer.ffns if present}
        self.bypass = layout.row_table(layout.fine_format, layer.bypass_rank, 2, spec.hidden)
        self.jobs = [job for ffn in self.ffns.values() for job in ffn.jobs] + [jobs.bypass] * bool(layer.bypass_rank)

    @property
    def decode_bytes(self) -> int:
        """What a decoding token reads if it runs the block."""
        return self.qkv.size + self.output.size + sum(ffn.decode_bytes for ffn in self.ffns.values())

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"qkv": self.qkv, "output": self.output, "bypass": self.bypass, **self.vectors}
        for ffn in self.ffns.values():
            if taken := fields.keys() & ffn.fields().keys():
                raise ValueError(
                    f"Two FFNs of a layer fill {sorted(taken)}. One needs its own fields in structs.Layer."
                )
            fields |= ffn.fields()
        return fields | {
            "ffn_reader": {"format": self.ffn_format},
            "routed": self.spec.routed,
            "dropped": self.spec.dropped,
        }
