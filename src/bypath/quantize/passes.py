"""Text through a model of which only one block is in memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bypath.checkpoint.reader import Checkpoint
from bypath.errors import UsageError
from bypath.model.block import run_layer
from bypath.model.planning import layer_plans
from bypath.model.segments import Segments
from bypath.progress import with_progress
from bypath.tensors import LAYER_EMBEDDING, LAYER_MAP, LAYER_NORM


@contextmanager
def loaded(checkpoint: Checkpoint, backbone: Any, name: str) -> Iterator[Any]:
    """One module of an empty backbone, in float32 for as long as the block lasts."""
    module = backbone.get_submodule(name)
    state = {key: checkpoint.read(f"model.{name}.{key}").to(torch.float32) for key in module.state_dict()}
    module.load_state_dict(state, assign=True)
    del state
    try:
        yield module.requires_grad_(False)
    finally:
        module.to("meta")


def each_layer(backbone: Any, work: str, backwards: bool = False) -> Iterable[int]:
    layers = range(len(backbone.layers))[:: -1 if backwards else 1]
    return with_progress(layers, work, "layers")


def check_finite(hidden: Tensor, layer: int) -> None:
    if not hidden.isfinite().all():
        raise UsageError(f"Layer {layer} gives values that are not finite, so this model cannot be quantised.")


class Text:
    """Windows of one length, each with the plan that its first `prompt_tokens` make."""

    def __init__(self, checkpoint: Checkpoint, backbone: Any, windows: Tensor, prompt_tokens: int) -> None:
        with loaded(checkpoint, backbone, "embed_tokens") as embedding:
            embeds = embedding(windows)
        segments, plan = Segments.of_batch(embeds, None, None), None
        if backbone.planner is not None:
            with loaded(checkpoint, backbone, "planner") as planner:
                plan = planner(segments.flatten(backbone.plan_input(windows, embeds)), segments, prompt_tokens)
        self.window, self.prompt_tokens = windows.shape[1], prompt_tokens
        self.ids, self.embedding_scale = windows.flatten(), backbone.config.embedding_scale
        self.embedded = backbone.embed(segments.flatten(embeds))  # [tokens, hidden]
        segments = segments.with_prompts(segments.sizes().clamp(max=prompt_tokens), None)
        inputs = () if backbone.layer_inputs is None else self._layer_inputs(checkpoint, backbone.layer_inputs)
        self._contexts = backbone.contexts(segments, layer_plans(plan, backbone.config), inputs=inputs)

    def _layer_inputs(self, checkpoint: Checkpoint, module: Any) -> tuple[Tensor, ...]:
        """The table is larger than all else, so only the text's own rows are read."""
        used, places = self.ids.unique(return_inverse=True)
        rows = torch.cat([checkpoint.read(LAYER_EMBEDDING, slice(row, row + 1)) for row in used.tolist()])
        state = {"from_embedding.weight": checkpoint.read(LAYER_MAP), "norm.weight": checkpoint.read(LAYER_NORM)}
        state = {name: each.float() for name, each in state.items()}
        return torch.func.functional_call(module, state, (rows[places].float(), self.embedded))

    def through(self, block: Any, layer: int, hidden: Tensor) -> Tensor:
        context = self._contexts[layer]
        hidden = run_layer(block, hidden, context).hidden
        if context.lends:  # the layers that read these are taken alone, with no gradient to this one
            context.lends[:] = [each if each is None else each.detach() for each in context.lends]
        return hidden
