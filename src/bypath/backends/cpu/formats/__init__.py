"""The weight formats, a file each, named as `weights` is. A file's `FORMAT` says how to write and to read its bytes."""

from bypath.backends.cpu.formats.base import BlockFormat
from bypath.backends.cpu.kernels.weights import WeightFormat
from bypath.checkpoint.quantised import Encoding
from bypath.plugins import load_plugin, plugin_names

AS_STORED = "stored"  # each matrix of a quantised checkpoint in the format of its own bits
UNSTORED = "int8b"  # for its other matrices


def weight_format(name: str) -> WeightFormat:
    return load_plugin(__name__, name, "weights").FORMAT


def block_format(encoding: Encoding) -> BlockFormat:
    """The one that holds such stored levels."""
    formats = (each for each in map(weight_format, plugin_names(__name__)) if isinstance(each, BlockFormat))
    return next(each for each in formats if each.encoding == encoding)
