"""The weight formats, a file each, named as `weights` is. A file's `FORMAT` says how to write and to read its bytes."""

from bypath.backends.cpu.formats.base import WeightFormat
from bypath.plugins import load_plugin


def weight_format(name: str) -> WeightFormat:
    return load_plugin(__name__, name, "weights").FORMAT
