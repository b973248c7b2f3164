"""Tensors that FSDP may have split over the processes."""

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_expert(bank: Tensor, expert: int) -> Tensor | None:
    """One expert of a bank, to change in place; None if another rank holds it."""
    if not isinstance(bank, DTensor):
        return bank[expert]
    rank, at = divmod(expert, -(-len(bank) // bank.device_mesh.size()))
    return bank.to_local()[at] if rank == bank.device_mesh.get_local_rank() else None


def placed_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """The part of `tensor` that belongs beside this rank's part of `parameter`."""
    if isinstance(parameter, DTensor) and tensor.shape == parameter.shape:
        mesh, placements = parameter.device_mesh, parameter.placements
        return distribute_tensor(tensor.to(parameter.device), mesh, placements, src_data_rank=None)
    return tensor
