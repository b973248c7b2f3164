"""The SwiGLU that every token runs. Beside experts, it is the shared expert."""

from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.context import Context
from bypath.model.ffn.base import FfnOutput, activate
from bypath.model.layers import RMSNorm, Router
from bypath.model.whole_experts import linear, own_experts
from bypath.spec import FfnSpec


class Dense(nn.Module):
    def __init__(self, config: BypathConfig, spec: FfnSpec) -> None:
        super().__init__()
        self.config, self.activation = config, spec.activation
        self.gate_proj = linear(config, config.hidden_size, spec.width)
        self.up_proj = linear(config, config.hidden_size, spec.width)
        self.down_proj = linear(config, spec.width, config.hidden_size)
        self.router = Router(1, config.hidden_size) if spec.router else None  # Qwen2-MoE's gate on the output
        self.output_norm = RMSNorm(config.hidden_size, config.rms_norm_eps) if spec.own_norms else None

    def forward(self, x: Tensor, context: Context) -> FfnOutput:
        own = own_experts(self.config, context.plan.experts, context.segments)
        output = self.down_proj(activate(self.activation, self.gate_proj(x, *own), self.up_proj(x, *own)), *own)
        output = output if self.output_norm is None else self.output_norm(output)
        return FfnOutput(output if self.router is None else output * self.router(x).sigmoid().to(output.dtype))


FFN = Dense
