"""Where a recurrent layer keeps its states: a ring of the latest, and after it the snapshots.

A token reads the state before it and writes the next one into another place, so keeping them costs no copy.
"""

from bypath.backends.cpu.kernels.memory import Address, as_floats, bytes_at, kernel
from bypath.spec import SNAPSHOT_TOKENS

RECENT_STATES = 16  # more than a draft has tokens


@kernel
def state_index(tokens: int) -> int:
    """Of the state after this many tokens."""
    return tokens % RECENT_STATES if tokens % SNAPSHOT_TOKENS else RECENT_STATES + tokens // SNAPSHOT_TOKENS


@kernel
def states_around(step: Address, token: Address, size: int) -> tuple[Address, Address]:
    """The state that the token reads and the one that it writes, each of `size` floats."""
    states = as_floats(bytes_at(token.sequence.states[step.layer]))
    return states + state_index(token.slot) * size, states + state_index(token.slot + 1) * size
