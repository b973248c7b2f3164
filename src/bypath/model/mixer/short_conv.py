"""LFM2's mixer: a causal convolution over the last few tokens, for each channel alone, between two gates."""

import torch
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.mixer.base import RecurrentMixer
from bypath.spec import RecurrentSpec


class ShortConv(RecurrentMixer):
    def __init__(self, config: BypathConfig, spec: RecurrentSpec) -> None:
        super().__init__(config, spec)
        channels, taps = spec.outputs, spec.state_size // spec.outputs + 1
        self.conv = nn.Conv1d(channels, channels, taps, groups=channels, bias=spec.bias)

    def scan(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The state is the convolution's last inputs."""
        input_gate, output_gate, x = inputs.chunk(3, 1)
        window = torch.cat([state.view(-1, x.shape[1]), input_gate * x])
        return output_gate * self.conv(window.T).T, window[len(x) :].flatten().clone()


MIXER = ShortConv
