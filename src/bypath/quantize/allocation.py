"""Which matrices get a bit more than was asked for."""

import math

from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.roles import matrix_roles

SPARE_BITS = 0.2  # a weight, over the whole model
PRIORITY = ("head", "qkv", "output", "down")
WIDER = {4: 5, 5: 6, 6: 8}


def allocate_bits(checkpoint: Checkpoint, bits: int) -> dict[str, int]:
    """By role. The spare bits go first to the roles that lose most for their size."""
    roles = matrix_roles(checkpoint.shapes)
    sizes = {role: sum(math.prod(checkpoint.shapes[name]) for name in names) for role, names in roles.items()}
    spare, chosen = SPARE_BITS * sum(sizes.values()), dict.fromkeys(roles, bits)
    if "embedding" in roles:  # a token reads one row of it, so its bits cost no time and no memory
        chosen["embedding"] = 8
    for kind in PRIORITY:
        for role in (each for each in reversed(roles) if each.rpartition(".")[2] == kind):
            if (cost := sizes[role] * (WIDER[bits] - bits)) <= spare:
                chosen[role], spare = WIDER[bits], spare - cost
    return chosen
