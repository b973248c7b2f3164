"""Gated DeltaNet, as in Qwen3.5. Each value head has a matrix S that maps keys to values, and for each token:

    S = decay S;  S += key (beta (value - key S));  output = query S

The queries, keys and values first pass a short convolution. The output is normed, and then gated.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.layers import RMSNorm
from bypath.model.mixer.base import RecurrentMixer
from bypath.spec import KEY_EPS, RecurrentSpec

CHUNK_TOKENS = 64  # whose updates are solved for together


class DeltaNet(RecurrentMixer):
    def __init__(self, config: BypathConfig, spec: RecurrentSpec) -> None:
        super().__init__(config, spec)
        channels, _, taps = spec.tensors["conv1d.weight"]
        self.conv1d = nn.Conv1d(channels, channels, taps, groups=channels, bias=False)
        self.A_log = nn.Parameter(torch.empty(spec.sizes["value_heads"]))
        self.dt_bias = nn.Parameter(torch.empty(spec.sizes["value_heads"]))
        self.norm = RMSNorm(spec.sizes["value_dim"], config.rms_norm_eps)

    def scan(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The state, in float32, is the convolution's last inputs and then the matrices."""
        sizes, (rate, beta, qkv, gate) = self.spec.sizes, inputs.split([*self.spec.projections.values()], 1)
        heads, key_dim, keys = sizes["value_heads"], sizes["key_dim"], sizes["key_heads"] * sizes["key_dim"]
        last, matrices = state.float().tensor_split([(sizes["taps"] - 1) * qkv.shape[1]])
        window = torch.cat([last.view(-1, qkv.shape[1]).to(qkv.dtype), qkv])
        q, k, v = F.silu(self.conv1d(window.T).T).float().tensor_split([keys, 2 * keys], 1)
        with torch.autocast(inputs.device.type, enabled=False):
            q, k = (_unit(each.unflatten(1, (-1, key_dim)), heads) for each in (q, k))
            log_decay = -self.A_log.float().exp() * F.softplus(rate.float() + self.dt_bias.float())
            tokens = (q * key_dim**-0.5, k, v.unflatten(1, (heads, -1)), beta.float().sigmoid(), log_decay)
            matrices, outputs = matrices.view(heads, key_dim, -1), []
            for chunk in zip(*(each.transpose(0, 1).split(CHUNK_TOKENS, 1) for each in tokens)):
                output, matrices = _run_chunk(matrices, *chunk)
                outputs.append(output)
        normed = self.norm(torch.cat(outputs, 1).transpose(0, 1)).flatten(1)
        state = torch.cat([window[len(inputs) :].flatten().float(), matrices.flatten()])
        return (normed * F.silu(gate.float())).to(inputs.dtype), state


def _unit(x: Tensor, heads: int) -> Tensor:
    """Each key head at length 1, once for each of its value heads."""
    return (x * (x.square().sum(2, keepdim=True) + KEY_EPS).rsqrt()).repeat_interleave(heads // x.shape[1], 1)


def _run_chunk(
    matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The first axis counts heads, and the second tokens. Each token's update depends linearly on those before it."""
    # [heads, to, from]. Differences of one running sum would lose the small decays that follow a large one.
    between = log_decay[:, :, None].expand(-1, -1, q.shape[1]).tril(-1).cumsum(1).exp().tril()
    from_start, beta = log_decay.cumsum(1).exp()[..., None], beta[..., None]
    wanted = beta * (v - from_start * (k @ matrices))
    updates = torch.linalg.solve_triangular(beta * between * (k @ k.mT), wanted, upper=False, unitriangular=True)
    outputs = from_start * (q @ matrices) + (between * (q @ k.mT)) @ updates
    return outputs, from_start[:, -1:] * matrices + (k * between[:, -1, :, None]).mT @ updates


MIXER = DeltaNet
