"""A range of a matrix's tiles times any number of tokens. Each tile is read from memory once."""

from bypath.engine.formats import F32, INT4, INT8, LANES
from bypath.engine.kernels.memory import Address, kernel
from bypath.engine.kernels.tiles import FLOAT_TOKENS, INTEGER_TOKENS, LINE, f16_tile, f32_tile, int4_tile, int8_tile

Rows = tuple[Address, int, Address]  # see tiles.Rows
PREFETCH_BYTES = 2048


@kernel
def multiply(matrix: Address, first: int, last: int, inputs: Rows, outputs: Rows, tokens: int, adding: bool) -> None:
    """Tile `first` lands at the start of each output row."""
    kind, tile_bytes = matrix.kind, matrix.tile_bytes
    most = INTEGER_TOKENS if kind in (INT8, INT4) else FLOAT_TOKENS
    groups = (tokens + most - 1) // most
    # With several groups of tokens, each fetches its share of the next tile, so that memory is never idle.
    pace, share = (LINE + groups - 1) // groups, tile_bytes // groups
    distance = PREFETCH_BYTES if groups == 1 else tile_bytes
    for number in range(first, last):
        weights = matrix.weights + number * tile_bytes
        landing = outputs[0] + (number - first) * LANES * 4
        for group in range(groups):
            start = group * most
            count = min(most, tokens - start)
            tile = (weights, matrix.columns, weights + (distance + group * share), pace)
            sources, targets = (inputs[0], inputs[1], inputs[2] + start), (landing, outputs[1], outputs[2] + start)
            if kind == INT8:
                int8_tile(tile, sources, targets, count, adding)
            elif kind == INT4:
                int4_tile(tile, sources, targets, count, adding)
            elif kind == F32:
                f32_tile(tile, sources, targets, count, adding)
            else:
                f16_tile(tile, sources, targets, count, adding)
