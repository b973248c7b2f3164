"""int8b with each block of 32 columns rotated, in the weights and the activations alike, so products are the same.

Most of int8b's error is in the activations, where one outlier sets the step for its whole block. The rotation, a
Hadamard transform, spreads the outlier over the block.
"""

import numpy as np

from bypath.backends.cpu.formats import int8b
from bypath.backends.cpu.formats.base import BlockFormat
from bypath.backends.cpu.sizes import BLOCK

SIGNS = np.array([[(-1) ** (row & column).bit_count() for column in range(BLOCK)] for row in range(BLOCK)], np.float32)


class RotatedInt8(BlockFormat):
    is_rotated = is_fit_for_head = True

    def encode_tiles(self, tiles: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        rotated = tiles.reshape(*tiles.shape[:2], -1, BLOCK) @ SIGNS * BLOCK**-0.5
        return super().encode_tiles(rotated.reshape(tiles.shape), None)


FORMAT = RotatedInt8("int8r", bits=8, trials=int8b.FORMAT.trials)
