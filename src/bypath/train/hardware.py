"""The machine's side of training: device, precision, compilation, and the other processes."""

import ctypes
import os
import platform
import shutil
from dataclasses import dataclass

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from bypath.errors import UsageError, log
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.devices import find_device
from bypath.train.settings import Settings

MOST_GRAPHS = 64
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    world: int = 1

    def __str__(self) -> str:
        count = torch.get_num_threads()
        threads = f" with {count} thread{'s' * (count > 1)}" if self.device.type == "cpu" else ""
        processes = f", in {self.world} processes" if self.world > 1 else ""
        return f"{self.device}{threads}, {str(self.dtype).removeprefix('torch.')}{processes}"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def memory(self) -> int:
        """The bytes of a device that is not the CPU."""
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory()
        return torch.get_device_module(self.device).get_device_properties(self.device).total_memory

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all processes."""
        if self.world > 1:
            tensor = tensor.to(self.device, copy=True)
            dist.all_reduce(tensor)
        return tensor

    def joined(self, tensor: Tensor) -> Tensor:
        """Every process's tensor, end to end."""
        if self.world == 1:
            return tensor
        parts = [torch.empty_like(tensor) for _ in range(self.world)]
        dist.all_gather(parts, tensor.contiguous())
        return torch.cat(parts)

    def barrier(self) -> None:
        if self.world > 1:
            dist.barrier()


def find_hardware(settings: Settings) -> Hardware:
    device, rank, world = _device(settings.device), 0, 1
    if (launched := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        group = PartialState(cpu=device.type == "cpu")
        if group.num_processes != launched:  # as on a Mac's GPU, where each would train alone into the one folder
            raise UsageError(
                f"{launched} processes were launched, but they cannot train together on {device.type}. "
                "Run without a launcher, or add --device cpu."
            )
        device, rank, world = group.device, group.process_index, group.num_processes
    if device.type == "cpu":
        device = torch.device("cpu")
        _keep_freed_memory()
    precision = settings.precision or ("bfloat16" if _has_bfloat16(device) else "float32")
    return Hardware(device, getattr(torch, precision), rank, world)


def spread(model: BypathForCausalLM, hardware: Hardware, parallel: str) -> nn.Module:
    """The module to call in training. Parallelism is applied from outside; the model knows nothing of it."""
    if hardware.world == 1:
        return model
    if parallel == "ddp":
        return DistributedDataParallel(model, broadcast_buffers=False)
    # Accelerate does not shard on a CPU, so we do.
    mesh = init_device_mesh(hardware.device.type, (hardware.world,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def compile_blocks(model: BypathForCausalLM, device: torch.device) -> bool:
    """Blocks that are alike share one compiled graph, which is far quicker to build than the whole model's."""
    if device.type not in ("cpu", "cuda") or not shutil.which(os.environ.get("CXX", "c++")):
        log.info("Training without torch.compile, which needs a C++ compiler and a CPU or CUDA device.")
        return False
    # Every shape of block that this process trains needs a graph, and past the limit torch would stop compiling.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_GRAPHS)
    for block in model.model.layers:
        block.compile(dynamic=False)
    return True


def _device(name: str | None) -> torch.device:
    if name is None:
        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None and shutil.which("nvidia-smi"):
            log.warning(f"There seems to be an NVIDIA GPU, but torch {torch.__version__} cannot use it. Using the CPU.")
        return found or torch.device("cpu")
    return find_device(name)


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware; emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _keep_freed_memory() -> None:
    """glibc hands large blocks back at once, and a step then spends a quarter of its time on page faults."""
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)
