"""Gemma's per-layer embeddings: a token has a short vector for each layer, which that layer gates and adds."""

from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.ffn.base import activate
from bypath.model.layers import RMSNorm
from bypath.spec import LayerSpec


class LayerInputs(nn.Module):
    def __init__(self, config: BypathConfig) -> None:
        super().__init__()
        self.size, total = config.layer_input_size, config.num_hidden_layers * config.layer_input_size
        self.table = nn.Embedding(config.vocab_size, total)
        self.from_embedding = nn.Linear(config.hidden_size, total, bias=False)
        self.norm = RMSNorm(self.size, config.rms_norm_eps)

    def forward(self, rows: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
        """From the tokens' rows of `table`, and the first block's input, to [tokens, size] for each layer."""
        mapped = (self.from_embedding(hidden) * hidden.shape[1] ** -0.5).unflatten(1, (-1, self.size))
        return ((self.norm(mapped) + rows.view_as(mapped) * self.size**0.5) * 0.5**0.5).unbind(1)


class LayerInputFfn(nn.Module):
    """An FFN whose `up` is the token's input for the layer."""

    def __init__(self, config: BypathConfig, spec: LayerSpec) -> None:
        super().__init__()
        self.activation = spec.activation
        self.in_proj = nn.Linear(config.hidden_size, spec.input_size, bias=False)
        self.out_proj = nn.Linear(spec.input_size, config.hidden_size, bias=False)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden: Tensor, layer_input: Tensor) -> Tensor:
        return self.norm(self.out_proj(activate(self.activation, self.in_proj(hidden), layer_input)))
