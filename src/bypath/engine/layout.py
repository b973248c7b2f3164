"""Where everything lies in a packed model. The layout follows from the shape, so the file does not store it.

Each expert's weights for all layers are one page-aligned run, so an expert outside every plan is never paged in.
A converted model's pools lie twice: as tiles for prompts, and a neuron at a time for plans.
"""

from dataclasses import dataclass
from typing import NamedTuple

from bypath.engine.formats import BLOCK, F32, INT8, LANES, round_up, row_bytes, tile_bytes
from bypath.shape import Shape

LINE, PAGE = 64, 2**16  # the largest page size in common use


@dataclass(frozen=True)
class Header:
    """What the engine needs to know of a model besides its weights."""

    shape: Shape
    kind: int
    context: int
    tied: bool
    qk_norm: bool
    biased: bool
    raw_gate: bool
    eps: float
    embedding_scale: float
    expert_scale: float
    plan_prefix: int
    plan_reads: str
    balance_bias: list[float] | None
    thresholds: list[float]  # for each layer
    quantiles: list[list[float] | None]


class Placed(NamedTuple):
    offset: int
    kind: int
    tiles: int
    tile_bytes: int
    columns: int

    @property
    def size(self) -> int:
        return self.tiles * self.tile_bytes


class PlacedRows(NamedTuple):
    offset: int
    kind: int
    row_bytes: int
    items: int  # neurons of three rows, or ranks of two
    size: int


class LayerLayout(NamedTuple):
    vectors: dict[str, int]  # offsets, by the names in kernels.structs.Layer
    qkv: Placed
    output: Placed
    ffns: list[tuple[Placed, Placed]]  # gate_up and down: the shared part, then each expert or the pool
    pool: PlacedRows
    correction: PlacedRows
    bypass: PlacedRows
    prior: int  # the offset of what a plan's sums start from, which each neuron's worth follows
    sums: slice  # this layer's place in a sequence's sums
    chosen: slice  # and in its neurons


class Layout:
    def __init__(self, header: Header) -> None:
        shape, kind = header.shape, header.kind
        self.size = 0
        self.width = round_up(shape.hidden, BLOCK)
        self.head_dim = round_up(shape.head_dim, BLOCK)
        self.qkv_width = (shape.heads + 2 * shape.kv_heads) * self.head_dim
        self.sums = self.chosen = 0
        self.layers = [self._layer(shape, kind, layer) for layer in range(shape.layers)]

        self.frequencies, self.final_gain = self._floats(self.head_dim // 2), self._floats(self.width)
        # int4 would cost the most quality here.
        table = F32 if kind == F32 else INT8
        self.head = self._matrix(table, shape.vocab, shape.hidden)
        self.embedding = self.head if header.tied else self._matrix(table, shape.vocab, shape.hidden)
        self.votes = self._floats(shape.vocab * shape.experts)  # each token's contribution to the planner's logits

        self.experts: list[range] = []
        for _ in range(shape.experts):
            start = self.size = round_up(self.size, PAGE)
            for layer in self.layers:
                layer.ffns.append(self._ffn(shape, kind, shape.expert_width))
            self.experts.append(range(start, self.size))

    def block_bytes(self, layer: int, experts: int) -> int:
        """What a decoding token reads of a layer that it runs."""
        placed = self.layers[layer]
        ffns = sum(up.size + down.size for up, down in placed.ffns[: 1 + experts])
        neurons = 3 * placed.pool.row_bytes * (placed.chosen.stop - placed.chosen.start)
        return placed.qkv.size + placed.output.size + ffns + neurons + placed.correction.size

    def _layer(self, shape: Shape, kind: int, layer: int) -> LayerLayout:
        sizes = dict.fromkeys(("router", "input_gain", "ffn_gain", "output_bias", "bypass_bias"), self.width)
        sizes |= {"query_gain": self.head_dim, "key_gain": self.head_dim, "qkv_bias": self.qkv_width}
        present, pool, fine = not shape.dropped[layer], shape.pools[layer], F32 if kind == F32 else INT8
        # Of each activation, of its square, of the input, and a count.
        sums = slice(self.sums, self.sums + (2 * round_up(pool, BLOCK) + self.width + LANES if pool else 0))
        chosen = slice(self.chosen, self.chosen + shape.chosen[layer])
        self.sums, self.chosen = sums.stop, chosen.stop
        return LayerLayout(
            {name: self._floats(size) for name, size in sizes.items()},
            self._matrix(kind, present * self.qkv_width, shape.hidden),
            self._matrix(kind, present * self.width, shape.heads * self.head_dim),
            [self._ffn(shape, kind, width) for width in (present * shape.shared_widths[layer], *[pool] * (pool > 0))],
            self._rows(kind, pool, 3),
            self._rows(fine, shape.correction_rank if pool else 0, 2),
            self._rows(fine, shape.bypass_rank if shape.bypass_weights(layer) else 0, 2),
            self._floats(sums.stop - sums.start + pool),
            sums,
            chosen,
        )

    def _rows(self, kind: int, items: int, rows_each: int) -> PlacedRows:
        size = items * rows_each * row_bytes(kind, self.width)
        return PlacedRows(self._take(size), kind, row_bytes(kind, self.width), items, size)

    def _ffn(self, shape: Shape, kind: int, width: int) -> tuple[Placed, Placed]:
        return self._matrix(kind, 2 * width, shape.hidden), self._matrix(kind, self.width if width else 0, width)

    def _matrix(self, kind: int, rows: int, columns: int) -> Placed:
        tiles, size = round_up(rows, LANES) // LANES, tile_bytes(kind, columns)
        return Placed(self._take(tiles * size), kind, tiles, size, round_up(columns, BLOCK))

    def _floats(self, count: int) -> int:
        return self._take(4 * count)

    def _take(self, size: int) -> int:
        offset, self.size = self.size, round_up(self.size + size, LINE)
        return offset
