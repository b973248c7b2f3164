"""The kinds of FFN, a file each, named as `FfnSpec.kind` is.

A file's `FFN` places, packs and describes one layer's weights. Its `STATE` is what a sequence keeps for all of them.
"""

from typing import Any

from bypath.plugins import load_plugin


def ffn_module(kind: str) -> Any:
    return load_plugin(__name__, kind, "The kind of FFN")
