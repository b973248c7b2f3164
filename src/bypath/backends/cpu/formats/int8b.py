"""Eight bits a weight, and a scale for each block, so that GGUF's Q8_0 loses nothing."""

from bypath.backends.cpu.formats.base import BlockFormat

FORMAT = BlockFormat("int8b", bits=8, trials=[-128.0 + trial for trial in range(6)])
