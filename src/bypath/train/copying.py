"""First weights with which a new model already copies from its context.

Left alone, a small model finds the two heads that copy (an induction circuit) only after millions of tokens, at a
step that varies by seed, and then needs a tenth fewer bits. That luck would decide every comparison of twins. These are
ordinary weights, which training is free to change.
"""

from typing import Any

import torch
from torch import Tensor

from bypath.config import BypathConfig
from bypath.model.causal_lm import BypathForCausalLM

EMBEDDING_DEVIATION = 0.3  # large, so that the first steps do not wipe out what the heads read
CONSTANT_SHARE = 0.3  # of the tokens' squared length, in feature 0, which is the same for all of them
QUERY_KEY_SCALE, NORM_GAIN, PREVIOUS_SCALE, COPY_SCALE = 2.0, 1.3, 0.6, 0.5


def can_copy(config: BypathConfig) -> bool:
    """The scales assume norms on queries and keys, and an embedding that is neither scaled nor the head."""
    fits = config.hidden_size > config.head_dim and config.head_dim % 4 == 0 and len(_full_layers(config)) >= 2
    return fits and config.qk_norm and not config.tie_word_embeddings and config.embedding_scale == 1


@torch.no_grad()
def wire_copying(model: BypathForCausalLM, seed: int) -> None:
    """One head writes each token's predecessor beside it. A later one finds where that equals the present token."""
    config, generator = model.config, torch.Generator().manual_seed(seed)
    size, half, quarter = config.head_dim, config.head_dim // 2, config.head_dim // 4
    attentions: list[Any] = [model.model.layers[layer].self_attn for layer in _full_layers(config)]
    first, second = attentions[:2]
    own, previous = _directions(config, generator).chunk(2)  # where a token's own identity lies, and its predecessor's
    copied = _directions(config, generator)

    embedding = model.model.embed_tokens.weight.normal_(generator=generator)
    embedding[:, 0] = 0
    model.lm_head.weight.copy_(embedding * config.initializer_range)  # so that copying a token predicts it
    embedding -= embedding @ previous.T @ previous
    embedding[:, 0] = (CONSTANT_SHARE * config.hidden_size) ** 0.5
    embedding *= EMBEDDING_DEVIATION

    # A constant query that is turned back by one position, in the pairs that rotate fast, meets the previous key.
    angles, scale = model.model.frequencies[first.spec.rope, size][:quarter], QUERY_KEY_SCALE / quarter**0.5
    first.q_proj.weight[:quarter, 0] = scale * angles.cos()
    first.q_proj.weight[half : half + quarter, 0] = -scale * angles.sin()
    first.k_proj.weight[:quarter, 0] = scale
    first.v_proj.weight[:half], first.o_proj.weight[:, :half] = PREVIOUS_SCALE * own, PREVIOUS_SCALE * previous.T

    # The match uses the pairs that rotate slowly, so that it holds at any distance.
    slow = [*range(quarter, half), *range(half + quarter, size)]
    second.q_proj.weight[slow], second.k_proj.weight[slow] = QUERY_KEY_SCALE * own, QUERY_KEY_SCALE * previous
    second.v_proj.weight[:size], second.o_proj.weight[:, :size] = COPY_SCALE * copied, COPY_SCALE * copied.T
    for norm in (first.q_norm, first.k_norm, second.q_norm, second.k_norm):
        norm.weight.fill_(NORM_GAIN)


def _full_layers(config: BypathConfig) -> list[int]:
    return [index for index, layer in enumerate(config.spec().layers) if not layer.routed and not layer.dropped]


def _directions(config: BypathConfig, generator: torch.Generator) -> Tensor:
    """[head_dim, hidden] random orthonormal rows that leave feature 0 out."""
    basis = torch.linalg.qr(torch.randn(config.hidden_size - 1, config.head_dim, generator=generator)).Q
    return torch.nn.functional.pad(basis.T, (1, 0))
