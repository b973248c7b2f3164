"""The SwiGLU that every token runs. Beside experts, it is the shared expert."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.ffn.base import FfnOutput
from bypath.model.layers import Router
from bypath.spec import FfnSpec


class Dense(nn.Module):
    attribute = "mlp"

    def __init__(self, config: BypathConfig, spec: FfnSpec) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, spec.width, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, spec.width, bias=False)
        self.down_proj = nn.Linear(spec.width, config.hidden_size, bias=False)
        self.router = Router(1, config.hidden_size) if spec.router_rows else None  # Qwen2-MoE's gate on the output

    def forward(self, x: Tensor, *routing: Any) -> FfnOutput:
        output = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return FfnOutput(output if self.router is None else output * self.router.score(x).sigmoid().to(output.dtype))


FFN = Dense
