"""What goes into a block beside the hidden states, and what comes out."""

from typing import Any, NamedTuple

from torch import Tensor

from bypath.model.segments import Segments


class LayerPlan(NamedTuple):
    """What has been decided for a layer before it runs. All of it is by document."""

    experts: Tensor | None = None  # [documents, top_k]; whole experts give [1, 1] if all documents have the same
    weights: Tensor | None = None
    neurons: Tensor | None = None  # of a converted FFN's pool
    offsets: Tensor | None = None
    sticky: list[Any] | None = None  # a StickyPlan or None


class Context(NamedTuple):
    segments: Segments
    plan: LayerPlan = LayerPlan()
    rule: str = "threshold"  # by which a depth router selects
    rotation: Tensor | None = None  # [tokens, 2, features], for attention
    cache: Any = None  # the layer's part of one, as its kind of mixer describes it
    layer_input: Tensor | None = None  # [tokens, size], the tokens' embeddings for this layer alone
    # With no cache, layers that share keys and values have one list. The first of them fills it.
    lends: list[Tensor | None] | None = None
    borrows: list[Tensor | None] | None = None


class Choices(NamedTuple):
    """What an FFN chose by itself."""

    experts: Tensor | None = None  # [tokens, top_k]
    weights: Tensor | None = None
    neurons: Tensor | None = None  # [documents, count]
    offsets: Tensor | None = None  # [documents, hidden]


class BlockOutput(NamedTuple):
    hidden: Tensor  # [tokens, hidden]
    scores: Tensor | None  # [tokens] of a depth router
    selected: Tensor | None
    choices: Choices
