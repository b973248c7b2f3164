"""Finding a device that torch can really use, and copying to it."""

import torch

from bypath.errors import UsageError


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UsageError(f"{name!r} is not a device. Try cpu, cuda or mps.") from error
    found = torch.accelerator.current_accelerator(check_available=True)
    usable = found is not None and device.type == found.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not usable:
        raise UsageError(f"torch {torch.__version__} finds no device {name} here. Use --device cpu.")
    return device


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without waiting, where that is safe for a temporary.

    CUDA stages the source before it returns. MPS would read it after it is freed, and a CPU before it has arrived.
    """
    return tensor.to(device, non_blocking=device.type in ("cuda", "meta"))
