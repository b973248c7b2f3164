"""Six bits a weight, and a scale for each block."""

from bypath.backends.cpu.formats.base import BlockFormat

FORMAT = BlockFormat("int6", bits=6, trials=[-29.0 - 0.3 * trial for trial in range(14)])
