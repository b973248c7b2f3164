"""The kinds of FFN, a file each, named as `FfnSpec.kind` is. A file's `FFN` is its module.

Each is built from `(config, spec)`, and called as `ffn(x, context)` on [tokens, hidden]. It returns an `FfnOutput`.
"""

from typing import Any

from bypath.config import BypathConfig
from bypath.plugins import load_plugin
from bypath.spec import FfnSpec


def build_ffn(config: BypathConfig, spec: FfnSpec) -> Any:
    return load_plugin(__name__, spec.kind, "The kind of FFN").FFN(config, spec)
