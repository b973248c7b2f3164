"""Packages in which each file is one choice: an architecture, a kind of FFN or a weight format."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from bypath.errors import check_choice


@cache  # every request asks
def plugin_names(package: str) -> tuple[str, ...]:
    """The files of `package`, but for `base`, which holds what they share."""
    files = pkgutil.iter_modules(import_module(package).__path__)
    return tuple(file.name for file in files if file.name != "base")


def load_plugin(package: str, name: Any, label: str) -> Any:
    """The module `name` of `package`. `label` says in the error what was being chosen."""
    check_choice(label, name, plugin_names(package))
    return import_module(f"{package}.{name}")
