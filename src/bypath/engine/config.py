"""The engine's options, which `Engine`, the runtime, the backends and the commands all share."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from bypath.errors import UsageError, check_choice, check_integer, check_number
from bypath.spec import ModelSpec


@dataclass(frozen=True)
class EngineConfig:
    """None leaves the choice to the backend. docs/engine.md has the details."""

    weights: str | None = None  # a format such as "int8", "int4" or "f32"; on the torch backend, a float type
    threads: int | None = None
    _: KW_ONLY
    context: int | None = None  # lowers the model's limit on the tokens in a request
    memory_bytes: int | None = None  # bounds the whole process's peak
    cache_bytes: int | None = None  # bounds the KV cache
    expert_bytes: int | None = None  # bounds the experts in memory
    adapters: Mapping[str, str | os.PathLike[str]] | None = None  # their folders, by the names that requests use
    expert: str | int | None = None  # for the requests that name none
    share: float | None = None  # sets the depth routers to run about this share of tokens
    stickiness: float = 0.0  # above 0, a response prefers the experts of its plan
    revision: str | None = None  # of a model on the hub
    device: str = "cpu"
    backend: str | None = None  # "native" or "torch"
    cached_prefixes: int = 0  # how many finished requests the prefix cache keeps
    draft: str | None = None  # "auto" guesses the next tokens from the context

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))  # it may be torch's own
        for name in ("threads", "context", "memory_bytes", "cache_bytes", "expert_bytes"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value)
        named = {} if self.adapters is None else self.adapters
        if not isinstance(named, Mapping) or not all(
            name and isinstance(name, str) and isinstance(path, str | os.PathLike) for name, path in named.items()
        ):
            raise UsageError('adapters must map names to folders, as in {"billing": "runs/billing"}.')
        check_number("stickiness", self.stickiness)
        check_choice("draft", self.draft, ("auto", None))

    def check_fits(self, spec: ModelSpec) -> None:
        if self.context and self.context > spec.context:
            raise UsageError(f"context {self.context:,} is past this model's limit of {spec.context:,} tokens.")
        if self.share is not None and not spec.routed_layers:
            raise UsageError("share sets the depth routers, and this model has none.")
        if self.stickiness and not spec.experts("token_moe"):
            raise UsageError("stickiness is for models whose tokens each choose their experts, and this is not one.")
