"""How many bits each matrix gets: more where rounding costs most, and fewer where it costs least."""

import math
from itertools import pairwise
from typing import NamedTuple

from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.roles import matrix_roles


class Width(NamedTuple):
    size: float  # bits a weight, with the scales
    error: float  # the mean square, where a block's largest weight is 1


WIDTHS = {4: Width(4.25, 9.1e-4), 5: Width(5.5, 2.8e-4), 6: Width(6.5, 6.8e-5), 8: Width(8.5, 4e-6)}
WIDER = dict(pairwise(WIDTHS))
MODEL_SIZES = {4: 4.68, 5: 5.68, 6: 6.68}  # bits a weight


def allocate_bits(checkpoint: Checkpoint, bits: int, sensitivities: dict[str, float]) -> dict[str, int]:
    """By role. Each further bit goes where it saves most KL for its bytes, until the model has its size."""
    sizes, reads = _weights_stored_and_read(checkpoint)
    chosen = {role: max(min(WIDTHS), bits - 1) if role in sensitivities else bits for role in sizes}
    spare = sum(size * (MODEL_SIZES[bits] - WIDTHS[chosen[role]].size) for role, size in sizes.items())
    # Memory and speed count alike, so a bit is cheaper in an expert, which few tokens read.
    prices = {role: 1 + reads[role] / size * sum(sizes.values()) / sum(reads.values()) for role, size in sizes.items()}

    def cost(role: str) -> float:
        return sizes[role] * (WIDTHS[WIDER[chosen[role]]].size - WIDTHS[chosen[role]].size)

    def worth(role: str) -> float:
        saved = sensitivities[role] * (WIDTHS[chosen[role]].error - WIDTHS[WIDER[chosen[role]]].error)
        return saved / (cost(role) * prices[role])

    while affordable := [role for role in sensitivities if chosen[role] in WIDER and cost(role) <= spare]:
        best = max(affordable, key=worth)
        spare, chosen[best] = spare - cost(best), WIDER[chosen[best]]
    # A token reads one row of an embedding that is not the head, so its bits cost no time and no memory.
    return {role: chosen.get(role, max(WIDTHS)) for role in matrix_roles(checkpoint.shapes)}


def _weights_stored_and_read(checkpoint: Checkpoint) -> tuple[dict[str, int], dict[str, int]]:
    """By role: all its weights, and those that one token reads."""
    spec, stored, read = checkpoint.config.spec(), {}, {}
    for role, names in matrix_roles(checkpoint.shapes).items():
        if role != "embedding":
            stored[role] = read[role] = 0
            for name in names:
                *experts, rows, columns = checkpoint.shapes[name]
                ffns = spec.layers[int(role.partition(".")[0])].ffns if experts else ()
                stored[role] += math.prod(checkpoint.shapes[name])
                read[role] += rows * columns * next((ffn.top_k for ffn in ffns if [ffn.experts] == experts), 1)
    return stored, read
