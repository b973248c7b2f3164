"""MXFP4 as safetensors hold it. 32 weights share a power of two, and each has a sign and one of eight magnitudes.

NAME_blocks   uint8  [..., rows, blocks, 16]   two neighbours in each byte, the first in its low half
NAME_scales   uint8  [..., rows, blocks]       the exponent, plus 127
"""

import numpy as np

NAME, GGML_TYPE = "mxfp4", "MXFP4"  # as `weights` asks for it, and as GGUF calls it
SUFFIXES = ("_blocks", "_scales")
LEVELS = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()


def stored_shapes(name: str, shape: list[int]) -> dict[str, list[int]]:
    blocks = [*shape[:-1], -(-shape[-1] // 32)]
    return {name + SUFFIXES[0]: [*blocks, 16], name + SUFFIXES[1]: blocks}


@np.errstate(over="ignore")  # what is not finite is refused later
def to_floats(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.ldexp(LEVELS[_codes(blocks)], scales[..., None].astype(np.int32) - 127).reshape(len(blocks), -1)


def to_ggml(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """There a block starts with its exponent, and a byte holds the weights j and j + 16."""
    codes = _codes(blocks)
    return np.concatenate([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], -1).reshape(len(blocks), -1)


def _codes(blocks: np.ndarray) -> np.ndarray:
    return np.stack([blocks & 15, blocks >> 4], -1).reshape(*blocks.shape[:-1], 32)
