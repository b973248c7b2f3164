"""The sizes that packing and the kernels share."""

import numpy as np

from bypath.spec import QUANTISED_BLOCK

LANES = 16  # floats in a vector, and rows in a tile
BLOCK = QUANTISED_BLOCK  # columns that are quantised together
LINE = 64  # bytes in a cache line
DISK_BLOCK = 4096  # a read that bypasses the page cache must be aligned to this
STREAMING_TOKENS = 4  # a product with no more than these waits for memory, and not for arithmetic
STREAMED_BLOCKS = 32  # of an FFN's inner width go into one such product, since long reads are the fastest
RANKS_AT_ONCE = 4  # of an adapter, whose rank is padded to a multiple

# A block of activations: 32 bytes, their float32 scale, and the sum that cancels the weights' zero point.
OPERAND_BLOCK_BYTES = BLOCK + 8
# For GGUF's types: the bytes, their scale, the negated sum of each 16 as int32, and the float32 sum of all, scaled.
SPAN_OPERAND_BLOCK_BYTES = BLOCK + 16
# AVX2 sums half a block in 16 bits. If no half block of weights or activations is longer than 181, no such sum can pass
# 181 * 181 < 2 ** 15. Rounding adds at most 2 to a length.
HALF_BLOCK_LENGTH = 179
SIX_BIT_HALF_BLOCK_LENGTH = 253  # of activations, beside weights whose half blocks are no longer than 128


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(array: np.ndarray, multiple: int, axis: int = -1) -> np.ndarray:
    """With zeros at the end of an axis, up to a multiple."""
    if not (missing := -array.shape[axis] % multiple):
        return array
    return np.pad(array, [(0, missing * (each == axis % array.ndim)) for each in range(array.ndim)])
