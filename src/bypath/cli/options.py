"""Options that several commands share, and how figures are printed."""

import json
import math
import re
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bypath.errors import CONTROL_CHARACTERS, UsageError, check_integer, printable
from bypath.machine import usable_cores

Model = Annotated[
    str, Argument(metavar="MODEL", help="A model's folder, a GGUF file, or a hub id such as owner/repo:Q4_K_M.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]

Data = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="A file, a folder or a hub data set; repeatable. Default: Python's own library."),
]
CalibrationData = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="A file, a folder or a hub data set; repeatable. Default: the model writes it."),
]
Columns = Annotated[
    list[str] | None, Option("--column", help="A table's column of text; repeatable. Default: text, or messages.")
]

Size = Annotated[
    str | None, Option(help="micro, mini, tiny (default), small, medium, large, 1b, 2 to 64, qmod-50m or slmoe-25m.")
]
Config = Annotated[Path | None, Option(help="A JSON file of settings, such as an earlier run's training/run.json.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; repeatable.")]
Device = Annotated[str | None, Option(help="cpu, cuda or mps. Default: a GPU if there is one.")]
Threads = Annotated[int | None, Option(help="Default: the physical cores that this process may use.")]
Tokenizer = Annotated[str | None, Option(help="Use this folder's or hub id's tokenizer instead of training one.")]

WEIGHTS_HELP = (
    "int8, int8r, int6, int5, int4 or f32. Default: as stored if quantised, else int8. Off the CPU: f32, bf16 or f16."
)
MEMORY_HELP = "The most for the whole process, such as 4GB or 800MB. Default: 85% of what is free."
EngineOptions = dict[str, Any]  # fields of `EngineConfig`


def _engine_options(
    weights: Annotated[str | None, Option(help=WEIGHTS_HELP)] = None,
    threads: Threads = None,
    context: Annotated[int | None, Option(help="The most tokens in a request. Default: as many as fit.")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help=MEMORY_HELP)] = None,
    share: Annotated[float | None, Option(help="Have the depth routers run about this share of tokens.")] = None,
    device: Annotated[str, Option(help="cpu; or cuda or mps, which run on the torch backend.")] = "cpu",
    expert_mb: Annotated[int | None, Option(help="The most memory for experts. Default: what --memory leaves.")] = None,
    stickiness: Annotated[float, Option(help="Above 0, a response prefers the experts of its plan. Try 0.2.")] = 0.0,
    adapters: Annotated[
        list[str] | None,
        Option("--adapter", metavar="NAME=DIR", help="A LoRA adapter, or a folder of experts; repeatable."),
    ] = None,
    expert: Annotated[
        str | None,
        Option(metavar="NAME", help="Run this adapter or expert, in place of the plan. Default: a lone --adapter."),
    ] = None,
) -> EngineOptions:
    placement = {"device": device, "expert_bytes": megabytes("--expert-mb", expert_mb), "stickiness": stickiness}
    return (
        {"weights": weights, "threads": threads, "context": context, "share": share}
        | placement
        | {"memory_bytes": None if memory is None else size_in_bytes("--memory", memory)}
        | {"adapters": _named_folders(adapters or []), "expert": expert}
    )


def _named_folders(assignments: list[str]) -> dict[str, str]:
    named = dict[str, str]()
    for name, _, folder in (each.partition("=") for each in assignments):
        if not name or not folder:
            raise UsageError(f"--adapter takes NAME=DIR, as in billing=runs/billing, not {name + folder!r}.")
        if name in named:
            raise UsageError(f"Two adapters are called {name}. Give each its own name.")
        named[name] = folder
    return named


def set_torch_threads(threads: int | None) -> None:
    if threads is not None:
        check_integer("--threads", threads)
        import_module("torch").set_num_threads(min(threads, usable_cores()))  # more could only take turns


def with_engine_flags(command: Callable[..., None], requests_choose: bool = False) -> Callable[..., None]:
    """Add the engine's flags to a command, which gets them as `engine`. It may declare one again, to word it itself.

    Unless its requests choose their own adapters, a lone one runs for all.
    """
    shared = signature(_engine_options).parameters
    own = {name: each for name, each in signature(command).parameters.items() if name != "engine"}

    @wraps(command)
    def run(**given: Any) -> None:
        engine = _engine_options(**{name: given[name] for name in shared})
        if engine["expert"] is None and not requests_choose:
            if len(engine["adapters"]) > 1:
                raise UsageError("Several adapters are given. Choose one with --expert.")
            engine["expert"] = next(iter(engine["adapters"]), None)
        command(engine=engine, **{name: given[name] for name in own})

    flags = [*own.values(), *(each for name, each in shared.items() if name not in own)]
    vars(run)["__signature__"] = Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    return run


def megabytes(flag: str, count: int | None) -> int | None:
    if count is None:
        return None
    check_integer(flag, count)
    return count * 10**6


def size_in_bytes(flag: str, text: str) -> int:
    """GB is 10 ** 9 bytes, and GiB is 2 ** 30."""
    if not (found := re.fullmatch(r"(\d{1,15}\.?\d*|\.\d+) ?([kmgt])(i?)b?", text.strip().lower())) or not float(
        found[1]
    ):
        raise UsageError(f"{flag} must be a size with its unit, such as 4GB, 1.5GiB or 800MB, not {text!r}.")
    return math.ceil(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1))


def report(figures: dict[str, Any], as_json: bool, lines: list[str]) -> None:
    print(json.dumps(figures) if as_json else printable("\n".join(lines)))


def show_text(text: str) -> None:
    """A model's text: as it is into a pipe, and without control characters at a terminal."""
    print(CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
