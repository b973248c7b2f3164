"""The Jinja environment of chat templates, as transformers sets it up. A template is a stranger's program."""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from bypath.checkpoint.controls import GUARD, unguarded


class CompiledTemplate(NamedTuple):
    template: Template
    names: frozenset[str]  # every variable, attribute and constant in it


@lru_cache(maxsize=8)
def compiled_template(text: str) -> CompiledTemplate:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, dict=_Dict(), namespace=_PublicNamespace)
    # Generation tags only mark what to train on.
    tree = sandbox.parse(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", text))
    names = {node.name for node in tree.find_all(nodes.Name)} | {node.attr for node in tree.find_all(nodes.Getattr)}
    names |= {str(node.value) for node in tree.find_all(nodes.Const)}
    return CompiledTemplate(sandbox.from_string(tree), frozenset(names))


class _Dict:
    """The class itself would offer its methods unbound, which the sandbox does not know to change their argument."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _PublicNamespace(Namespace):
    """A name with an underscore could pose as one of Python's own."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}, which starts with an underscore")
        super().__setitem__(name, value)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML. A guard must not be escaped either, or it could not be dropped."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return text.replace(json.dumps(GUARD)[1:-1], GUARD)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(unguarded(str(message)))
