"""Five bits a weight, and a scale for each block."""

from bypath.backends.cpu.formats.base import BlockFormat

FORMAT = BlockFormat("int5", bits=5, trials=[-14.2 - 0.25 * trial for trial in range(14)])
