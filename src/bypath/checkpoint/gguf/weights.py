"""One GGUF tensor in the form that a Bypath checkpoint stores."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bypath.checkpoint.quantised import SCALES, Quantised
from bypath.spec import QUANTISED_BLOCK

FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)
# These have one scale for each 32 levels, as ours do, so they lose nothing. Any other type is rounded to 8 bits.
KEPT_BITS = {Type.Q4_0: 4, Type.Q5_0: 5, Type.Q8_0: 8}
WEIGHTS_AT_ONCE = 2**20


def is_readable(kind: Type) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def stored_bytes(tensor: gguf.ReaderTensor) -> int:
    if tensor.tensor_type in FLOAT_TYPES:
        return tensor.n_bytes
    return tensor.n_elements // QUANTISED_BLOCK * (2 + KEPT_BITS.get(tensor.tensor_type, 8) * QUANTISED_BLOCK // 8)


def as_floats(rows: np.ndarray, kind: Type, gain: float) -> Tensor:
    """A 16-bit matrix stays so, unless it is scaled."""
    if kind in (Type.F16, Type.BF16) and gain == 1:
        return torch.tensor(rows.view(np.int16)).view(torch.float16 if kind == Type.F16 else torch.bfloat16)
    return torch.tensor(gguf.dequantize(rows, kind)) * gain


def as_levels(name: str, rows: np.ndarray, kind: Type, gain: float) -> dict[str, Tensor]:
    """`rows` is [..., bytes in a row]."""
    flat = rows.reshape(-1, rows.shape[-1])
    step = max(1, WEIGHTS_AT_ONCE // flat.shape[1])
    parts = [_quantised(flat[at : at + step], kind, gain).stored(name) for at in range(0, len(flat), step)]
    return {
        key: torch.cat([part[key] for part in parts]).unflatten(0, rows.shape[:-1]) for key in (name, name + SCALES)
    }


def _quantised(rows: np.ndarray, kind: Type, gain: float) -> Quantised:
    if kind in KEPT_BITS:
        # A block starts with its scale. With that set to 1, the library's weights are the levels themselves.
        blocks = np.array(rows).reshape(len(rows), -1, gguf.GGML_QUANT_SIZES[kind][1])
        scales = torch.tensor(blocks[..., :2].copy().view(np.float16)[..., 0])
        blocks[..., :2] = np.ones(1, np.float16).view(np.uint8)
        levels = torch.tensor(gguf.dequantize(blocks, kind))
        return Quantised(levels.to(torch.int8), (scales.float() * gain).half(), KEPT_BITS[kind])
    weights = torch.tensor(gguf.dequantize(rows, kind)).unflatten(1, (-1, QUANTISED_BLOCK)) * gain
    scales = (weights.abs().amax(-1) / 127).half()
    levels = (weights / scales[..., None]).nan_to_num(0, 0, 0).round().clamp(-127, 127)
    return Quantised(levels.to(torch.int8), scales, 8)
