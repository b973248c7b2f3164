"""Language models that spend compute only where it is needed.

Names resolve on first use, so importing the package imports neither torch nor transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bypath.errors import require_extra

if TYPE_CHECKING:
    from bypath.checkpoint.load import load
    from bypath.config import BypathConfig
    from bypath.engine.api import Engine
    from bypath.engine.request import Completion
    from bypath.engine.sampling import SamplingParams
    from bypath.model.cache import BypathCache
    from bypath.model.causal_lm import BypathForCausalLM
    from bypath.model.decoder import BypathModel

__version__ = "0.1.0"
__all__ = [
    "BypathCache",
    "BypathConfig",
    "BypathForCausalLM",
    "BypathModel",
    "Completion",
    "Engine",
    "SamplingParams",
    "load",
]

_HOMES = {
    "BypathCache": "model.cache",
    "BypathConfig": "config",
    "BypathForCausalLM": "model.causal_lm",
    "BypathModel": "model.decoder",
    "Completion": "engine.request",
    "Engine": "engine.api",
    "SamplingParams": "engine.sampling",
    "load": "checkpoint.load",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bypath' has no attribute {name!r}")
    if not _HOMES[name].startswith("engine."):
        require_extra("train", f"bypath.{name}")
    return getattr(import_module(f"bypath.{_HOMES[name]}"), name)
