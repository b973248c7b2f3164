"""The kinds of FFN, a file each, named as `FfnSpec.kind` is. A file's `FFN` is its module.

Each is built from `(config, spec)`, stands in the block under its `attribute`, and is called alike:

    ffn(x, segments, chosen, values) -> FfnOutput

`x` is [tokens, hidden]. `chosen` and `values` are what the caller has already decided for this layer, or None.
"""

from typing import Any

from bypath.config import BypathConfig
from bypath.plugins import load_plugin
from bypath.spec import FfnSpec


def build_ffn(config: BypathConfig, spec: FfnSpec) -> Any:
    return load_plugin(__name__, spec.kind, "The kind of FFN").FFN(config, spec)
