"""Four bits a weight, evenly spaced, and a scale for each block, so that GGUF's Q4_0 loses nothing."""

from bypath.backends.cpu.formats.base import BlockFormat

FORMAT = BlockFormat("int4b", bits=4, trials=[-6.6 - 0.2 * trial for trial in range(14)])
