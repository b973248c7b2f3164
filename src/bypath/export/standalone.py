"""Bypath's torch model as files beside a checkpoint, which transformers loads with `trust_remote_code`.

They are the package's own sources, so there is no second model to keep in step. transformers takes only one flat
folder of modules, so `bypath.model.block` becomes `bypath_model_block`, and the imports are rewritten to match.
"""

import ast
import sys
from importlib.util import find_spec
from pathlib import Path

import bypath
from bypath.plugins import plugin_names

AUTO_MAP = {
    "AutoConfig": "modeling_bypath.BypathConfig",
    "AutoModel": "modeling_bypath.BypathModel",
    "AutoModelForCausalLM": "modeling_bypath.BypathForCausalLM",
}
PACKAGES = ("bypath.model.mixer", "bypath.model.ffn")  # whose files are found by name
AVAILABLE = {"torch", "transformers", "numpy", "huggingface_hub", *sys.stdlib_module_names}  # with transformers
ENTRY = '''\
"""The model's classes, from Bypath {version} (Apache License 2.0)."""

from .bypath_config import BypathConfig
from .bypath_model_causal_lm import BypathForCausalLM
from .bypath_model_decoder import BypathModel

# transformers copies the files that are named in this way.
{listed}
'''
PLUGINS = '''\
"""Finds a kind of mixer or FFN among the files of this folder."""

from importlib import import_module


def load_plugin(package, name, label):
    return import_module(f"{package}_{name}")
'''


def model_code() -> dict[str, str]:
    """The sources, by file name."""
    sources = {"bypath.plugins": PLUGINS}
    wanted = ["bypath.model.causal_lm", *(f"{each}.{kind}" for each in PACKAGES for kind in plugin_names(each))]
    while wanted:
        if (module := wanted.pop()) not in sources:
            sources[module], imported = _rewritten(module)
            wanted += imported
    listed = "\n".join(f"from .{_flat(module)} import __doc__ as _" for module in sorted(sources))
    files = {f"{_flat(module)}.py": source for module, source in sources.items()}
    return files | {"modeling_bypath.py": ENTRY.format(version=bypath.__version__, listed=listed)}


def _rewritten(module: str) -> tuple[str, list[str]]:
    """A module's source with flat imports, and the modules of ours that it imports."""
    source = _path(module).read_text(encoding="utf-8")
    lines, imported = source.split("\n"), []
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(statements, key=lambda node: -node.lineno):
        origin = (node.module or "") if isinstance(node, ast.ImportFrom) else node.names[0].name
        if origin.partition(".")[0] in AVAILABLE:
            continue
        # Any other library serves only functions that the model never calls.
        replacements = []
        for alias in node.names if origin.startswith("bypath") else ():
            name = alias.asname or alias.name
            if _path(origin).name == "__init__.py" and find_spec(inner := f"{origin}.{alias.name}"):
                imported.append(inner)
                replacements.append(f"from . import {_flat(inner)} as {name}")
            else:
                imported.append(origin)
                replacements.append(f"from .{_flat(origin)} import {ast.unparse(alias)}")
        lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + each for each in replacements or ["pass"]]
    return "\n".join(lines), imported


def _path(module: str) -> Path:
    spec = find_spec(module)
    assert spec and spec.origin
    return Path(spec.origin)


def _flat(module: str) -> str:
    return module.replace(".", "_")
