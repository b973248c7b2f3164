"""How many bits each matrix gets: more where rounding costs most, and fewer where it costs least."""

import math
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from bypath.checkpoint.reader import Checkpoint
from bypath.tensors import LOOKED_UP, matrix_roles


class Width(NamedTuple):
    size: float  # bits a weight, with the scales
    error: float  # the mean square, where a block's largest weight is 1


WIDTHS = {4: Width(4.25, 9.1e-4), 5: Width(5.5, 2.8e-4), 6: Width(6.5, 6.8e-5), 8: Width(8.5, 4e-6)}
WIDER = dict(pairwise(WIDTHS))
MODEL_SIZES = {4: 4.68, 5: 5.68, 6: 6.68}  # bits a weight


def allocate_bits(checkpoint: Checkpoint, bits: int, sensitivities: dict[str, float]) -> dict[str, int]:
    """By role. Each further bit goes where it saves most KL for its bytes, until the model has its size."""
    roles, spec = matrix_roles(checkpoint.tensors), checkpoint.source.spec
    stored, read, losses = Counter[str](), Counter[str](), dict(sensitivities)
    for role in (each for each in roles if each not in LOOKED_UP):
        for *experts, rows, columns in (checkpoint.tensors[name].shape for name in roles[role]):
            ffns = spec.layers[int(role.partition(".")[0])].ffns if experts else ()
            stored[role] += math.prod(experts) * rows * columns
            read[role] += next((ffn.top_k for ffn in ffns if [ffn.experts] == experts), 1) * rows * columns
            if experts:  # one wider expert would widen every slot of the expert cache
                losses.pop(role, None)
    # Memory and speed count alike. They differ in a model with experts, of which a token reads few.
    shares = {role: (stored[role] / stored.total() + read[role] / read.total()) / 2 for role in stored}
    # A token reads one row of an embedding that is not the head, so its bits cost no time and no memory.
    return dict.fromkeys(roles, max(WIDTHS)) | _spend(bits, shares, losses)


def _spend(bits: int, shares: dict[str, float], losses: dict[str, float]) -> dict[str, int]:
    """A role with no loss keeps `bits`."""
    chosen = {role: max(min(WIDTHS), bits - 1) if role in losses else bits for role in shares}
    spare = sum(share * (MODEL_SIZES[bits] - WIDTHS[chosen[role]].size) for role, share in shares.items())

    def cost(role: str) -> float:
        return shares[role] * (WIDTHS[WIDER[chosen[role]]].size - WIDTHS[chosen[role]].size)

    def gain(role: str) -> float:
        return losses[role] * (WIDTHS[chosen[role]].error - WIDTHS[WIDER[chosen[role]]].error) / cost(role)

    while affordable := [role for role in losses if chosen[role] in WIDER and cost(role) <= spare]:
        best = max(affordable, key=gain)
        spare, chosen[best] = spare - cost(best), WIDER[chosen[best]]
    return chosen
