"""The matrices that a quantised model holds, by role. Those of one role read the same input, and share a format."""

import re
from collections import defaultdict
from collections.abc import Iterable

from bypath.checkpoint.snapshot import Folder
from bypath.files import read_json

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYER_ROLES = {
    "qkv": r"self_attn\.[qkv]_proj\.weight",
    "output": r"self_attn\.o_proj\.weight",
    "gate_up": r"(mlp|experts|moe)\.(gate|up)_proj(\.weight)?",
    "down": r"(mlp|experts|moe)\.down_proj(\.weight)?",
}


def matrix_roles(names: Iterable[str]) -> dict[str, list[str]]:
    """Of a checkpoint's tensors, from a role such as "3.qkv" or "head" to its matrices. A tied pair is the head."""
    names = list(names)
    roles = defaultdict(list, {"head": [HEAD], "embedding": [EMBEDDING]} if HEAD in names else {"head": [EMBEDDING]})
    for name in names:
        for role, pattern in LAYER_ROLES.items():
            if found := re.fullmatch(rf"model\.layers\.(\d+)\.{pattern}", name):
                roles[f"{found[1]}.{role}"].append(name)
    return dict(roles)


def stored_weights(folder: Folder) -> str | None:
    """The name that a quantised model gives its weights, such as "int4"; None for any other model."""
    path = folder / "config.json"
    name = read_json(path).get("quantised") if path.is_file() else None
    return name if isinstance(name, str) else None
