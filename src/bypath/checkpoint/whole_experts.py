"""One expert of a model whose experts are whole models, read as a checkpoint with no experts."""

from torch import Tensor

from bypath.checkpoint.quantised import Quantised
from bypath.checkpoint.reader import Checkpoint
from bypath.config import BypathConfig
from bypath.model.whole_experts import differences_name

PLANNER = "model.planner.votes"


class ExpertCheckpoint(Checkpoint):
    def __init__(self, source: Checkpoint, expert: int) -> None:
        vars(self).update(vars(source))
        self._source, self._expert = source, expert
        self.config = BypathConfig(**source.config.to_dict() | {"num_experts": 0, "format_version": 1})
        self._own = {name: own for name in source.shapes if (own := differences_name(name)) in source.shapes}
        hidden = {*self._own.values(), PLANNER}
        self.shapes = {name: shape for name, shape in source.shapes.items() if name not in hidden}
        self.bits = {name: source.bits[own] for name, own in self._own.items() if own in source.bits}
        self.uneven = {name for name, own in self._own.items() if own in source.uneven}

    def read(self, name: str) -> Tensor:
        shared = self._source.read(name)
        return shared.float() + self._source.read_expert(self._own[name], self._expert) if name in self._own else shared

    def read_quantised(self, name: str, expert: int | None = None) -> Quantised:
        return self._source.read_quantised(self._own[name], self._expert)


def expert_checkpoints(checkpoint: Checkpoint) -> list[Checkpoint]:
    """One for each whole expert, or else the checkpoint itself."""
    if not checkpoint.config.has_whole_experts():
        return [checkpoint]
    return [ExpertCheckpoint(checkpoint, expert) for expert in range(checkpoint.config.num_experts)]
