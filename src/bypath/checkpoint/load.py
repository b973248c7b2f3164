"""`bypath.load`: any supported checkpoint as the torch model."""

import torch

import bypath.hf  # noqa: F401
from bypath.checkpoint.origin import read_origin
from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.source import Source, open_source
from bypath.errors import UsageError
from bypath.model.causal_lm import BypathForCausalLM


def load(
    source: Source,
    *,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | str = "cpu",
    revision: str | None = None,
    share: float | None = None,
) -> BypathForCausalLM:
    """Load a model of any architecture in `checkpoint/arch` from a folder or a hub id, in eval mode.

    `share` sets the depth routers to run about that share of tokens, instead of the capacity they were trained for.
    """
    precision = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(precision, torch.dtype) or not precision.is_floating_point:
        raise UsageError(f"dtype must be a floating-point type, such as float32 or bfloat16, not {dtype!r}.")
    folder = open_source(source, revision)
    model = Checkpoint(folder).model(precision, device)
    model.origin = read_origin(source, folder.path)
    model.name_or_path = model.config.name_or_path = str(source)  # PEFT and TRL find the base and tokenizer by it
    if share is not None:
        if not model.config.depth_layers:
            raise UsageError("share sets the depth routers, and this model has none.")
        for router in model.model.depth_routers().values():
            router.aim_at(share)
    return model.eval()
