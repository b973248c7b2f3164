"""The weight formats, a file each, named as `weights` is. A file's `FORMAT` says how to write and to read its bytes."""

from bypath.backends.cpu.formats.base import BlockFormat, WeightFormat
from bypath.plugins import load_plugin, plugin_names

AS_STORED = "stored"  # each matrix of a quantised checkpoint in the format of its own bits


def weight_format(name: str) -> WeightFormat:
    return load_plugin(__name__, name, "weights").FORMAT


def block_format(bits: int, is_uneven: bool = False) -> BlockFormat:
    """The one that holds such stored levels."""
    formats = (each for each in map(weight_format, plugin_names(__name__)) if isinstance(each, BlockFormat))
    return next(each for each in formats if (each.bits, bool(each.table)) == (bits, is_uneven))
