"""Float32 matrix products through oneDNN. torch sends them to MKL, which runs at half the speed on AMD's AVX-512."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# On Intel's own CPUs MKL is as fast, and needs no transposed copies.
USES_ONEDNN = HAS_ONEDNN and "Intel" not in torch.cpu.get_capabilities().get("cpu_name", "")
ROWS_MULTIPLE = 128  # oneDNN compiles a kernel for each shape, which does not pay for groups of any size


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for float32 matrices on the CPU, or for stacks of them. It has no gradient."""
    if a.ndim == 3:
        return product(a[0], b[0])[None] if len(a) == 1 else a @ b
    if not USES_ONEDNN or not a.numel():
        return a @ b
    return _onednn(a, b)


# An operator of our own, since torch.compile cannot lower this one for weights that are still being trained.
@torch.library.custom_op("bypath::product", mutates_args=())
def _onednn(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.T if b.is_contiguous() else b.T.contiguous(), None, "none", [], "")


_onednn.register_fake(lambda a, b: a.new_empty(len(a), b.shape[1]))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), (grad,) = ctx.saved_tensors, grads
        # The left operand gets transposed in memory, so the narrower one goes there.
        weight_grad = product(grad.T, x) if grad.shape[1] <= x.shape[1] else product(x.T, grad).T
        return product(grad, weight), weight_grad


class OneDnnLinears(TorchFunctionMode):
    """While it is entered, `F.linear` takes this way for the shapes of a training step."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and _suits(*args):
            return _Linear.apply(*args[:2])
        return function(*args, **(kwargs or {}))


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return bias is None and x.ndim == 2 and len(x) > 0 and len(x) % ROWS_MULTIPLE == 0 and len(weight) > 1
