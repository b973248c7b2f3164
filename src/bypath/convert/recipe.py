"""What a conversion is asked to do, checked before anything slow begins."""

from collections.abc import Sequence
from dataclasses import dataclass

from bypath.config import BypathConfig
from bypath.errors import UsageError, check_integer, check_number

CALIBRATION_TOKENS = 8192
LEAST_TOKENS = 16  # in a window, and so in a context


@dataclass(frozen=True)
class Recipe:
    depth: float
    data: Sequence[str] = ()
    columns: Sequence[str] = ()
    heal_minutes: float = 0
    routers: bool = False
    rank: int | None = None
    calibration_tokens: int = CALIBRATION_TOKENS
    seed: int = 0
    device: str | None = None

    def __post_init__(self) -> None:
        check_number("--depth", self.depth, positive=True, most=1)
        check_number("--heal-minutes", self.heal_minutes)
        check_integer("--calibration-tokens", self.calibration_tokens, least=LEAST_TOKENS, most=2**20)
        check_integer("--seed", self.seed, least=0, most=2**32 - 1)

    def check_model(self, config: BypathConfig) -> None:
        if config.depth_layers or config.num_experts or config.is_converted() or not config.intermediate_size:
            raise UsageError("convert takes a dense model, and this one is already routed.")
        if self.routers and config.layer_mixers:
            raise UsageError("--routers cannot choose among recurrent layers. Leave it out, to drop layers instead.")
        if config.layer_input_size or any(layer.kv_source is not None for layer in config.spec().layers):
            raise UsageError("convert cannot skip layers that share keys and values, or have their own embeddings.")
        check_integer("The model's context", config.max_position_embeddings, least=LEAST_TOKENS)
        if self.rank is not None:
            check_integer("--rank", self.rank, least=0, most=config.hidden_size)
        if self.depth * config.num_hidden_layers < 1 - 1e-9:
            raise UsageError(
                f"--depth {self.depth} would keep none of the {config.num_hidden_layers} layers. Raise it."
            )
