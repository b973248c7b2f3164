"""What a conversion is asked to do, checked before anything slow begins."""

from collections.abc import Sequence
from dataclasses import dataclass

from bypath.config import BypathConfig
from bypath.errors import UsageError, check_integer, check_number

CALIBRATION_TOKENS = 8192
LEAST_TOKENS = 16  # in a window, and so in a context


@dataclass(frozen=True)
class Recipe:
    ffn: float | None = None
    depth: float | None = None
    data: Sequence[str] = ()
    columns: Sequence[str] = ()
    heal_minutes: float = 0
    even: bool = False
    routers: bool = False
    rank: int | None = None
    calibration_tokens: int = CALIBRATION_TOKENS
    seed: int = 0
    device: str | None = None

    def __post_init__(self) -> None:
        if self.ffn is None and self.depth is None:
            raise UsageError("Say what to keep active: --ffn SHARE, --depth SHARE, or both.")
        for flag, share in (("--ffn", self.ffn), ("--depth", self.depth)):
            if share is not None:
                check_number(flag, share, positive=True, most=1)
        if self.even and self.ffn is None:
            raise UsageError("--even shapes the FFNs, so it needs --ffn.")
        if self.routers and self.depth is None:
            raise UsageError("--routers choose among layers, so they need --depth.")
        check_number("--heal-minutes", self.heal_minutes)
        check_integer("--calibration-tokens", self.calibration_tokens, least=LEAST_TOKENS, most=2**20)
        check_integer("--seed", self.seed, least=0, most=2**32 - 1)

    def check_model(self, config: BypathConfig) -> None:
        if config.depth_layers or config.num_experts or config.is_converted() or not config.intermediate_size:
            raise UsageError("convert takes a dense model, and this one is already routed.")
        check_integer("The model's context", config.max_position_embeddings, least=LEAST_TOKENS)
        if self.rank is not None:
            check_integer("--rank", self.rank, least=0, most=config.hidden_size)
        if self.depth is not None and self.depth * config.num_hidden_layers < 1 - 1e-9:
            raise UsageError(
                f"--depth {self.depth} would keep none of the {config.num_hidden_layers} layers. Raise it."
            )
