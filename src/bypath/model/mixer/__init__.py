"""The kinds of mixer, a file each, named as a mixer spec's `kind` is. A file's `MIXER` is its module.

Each is built from `(config, spec)`, and called as `mixer(x, context)` on a flat run of documents, [tokens, hidden].
"""

from torch import nn

from bypath.config import BypathConfig
from bypath.plugins import load_plugin
from bypath.spec import AttentionSpec, RecurrentSpec


def build_mixer(config: BypathConfig, spec: AttentionSpec | RecurrentSpec) -> nn.Module:
    return load_plugin(__name__, spec.kind, "The kind of mixer").MIXER(config, spec)
