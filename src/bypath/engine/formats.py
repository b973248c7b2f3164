"""How matrices lie in memory. The packer and the kernels both follow this; docs/engine.md draws it.

A matrix is a run of tiles. A tile holds 16 rows side by side, so one vector holds one sum for each row and no kernel
ever adds across a vector. Columns come in blocks of 32, and activations are quantised in the same blocks.
"""

LANES = 16
BLOCK = 32
INT8, INT4, F32, F16 = range(4)
FORMATS = {"int8": INT8, "int4": INT4, "f32": F32}

# Weights are stored unsigned, as x86's byte products need.
INT8_OFFSET, INT4_OFFSET = 128, 8
# AVX2 sums half a block in 16 bits. If no half block of weights or activations is longer than 181, no such sum can pass
# 181 * 181 < 2 ** 15. Rounding adds at most 2 to a length.
HALF_BLOCK_LENGTH = 179
# 32 bytes, their float32 scale, and the sum that cancels the weights' offset.
OPERAND_BLOCK_BYTES = BLOCK + 8

HEADER_BYTES = {INT8: 4 * LANES, INT4: 0, F32: 0}  # int8 has a float32 scale for each row
BLOCK_BYTES = {INT8: LANES * BLOCK, INT4: LANES * (BLOCK // 2 + 2), F32: LANES * BLOCK * 4}  # int4: one in each block

# What is read a neuron at a time lies a row at a time: a float32 scale, padding, and the blocks.
ROW_HEADER_BYTES = 16
ROW_BLOCK_BYTES = {INT8: BLOCK, INT4: BLOCK // 2 + 4, F32: BLOCK * 4}  # int4: a float32 scale in each block


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def tile_bytes(kind: int, columns: int) -> int:
    return HEADER_BYTES[kind] + round_up(columns, BLOCK) // BLOCK * BLOCK_BYTES[kind]


def row_bytes(kind: int, columns: int) -> int:
    return ROW_HEADER_BYTES + round_up(columns, BLOCK) // BLOCK * ROW_BLOCK_BYTES[kind]
