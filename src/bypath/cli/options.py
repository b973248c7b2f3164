"""Options that several commands share, and how figures are printed."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bypath.errors import CONTROL_CHARACTERS, check_integer, printable

Model = Annotated[str, Argument(metavar="MODEL", help="A model's folder, its hub id, or a .gguf file.")]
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
Tokenizer = Annotated[str | None, Option(help="Use this folder's or hub id's tokenizer instead of training one.")]

Weights = Annotated[
    str | None,
    Option(
        help="int8, int8r, int6, int5, int4n, int4 or f32. Default: as stored if quantised, else int8. "
        "Off the CPU: f32, bf16 or f16."
    ),
]
Threads = Annotated[int | None, Option(help="Default: the physical cores that this process may use.")]
Context = Annotated[int | None, Option(help="The most tokens in a request. Default: the model's limit.")]
Share = Annotated[float | None, Option(help="Have the depth routers run about this share of tokens.")]
EngineDevice = Annotated[str, Option(help="cpu; or cuda or mps, which run on the torch backend.")]
ExpertMb = Annotated[int | None, Option(help="The most memory for experts. Default: what is free.")]
Stickiness = Annotated[float, Option(help="Above 0, a response prefers the experts of its plan. Try 0.2.")]


def placement(device: str, expert_mb: int | None, stickiness: float) -> dict[str, Any]:
    """These three flags as the engine's arguments."""
    return {"device": device, "expert_bytes": megabytes("--expert-mb", expert_mb), "stickiness": stickiness}


def megabytes(flag: str, count: int | None) -> int | None:
    if count is None:
        return None
    check_integer(flag, count)
    return count * 10**6


def report(figures: dict[str, Any], as_json: bool, lines: list[str]) -> None:
    print(json.dumps(figures) if as_json else printable("\n".join(lines)))


def show_text(text: str) -> None:
    """A model's text: as it is into a pipe, and without control characters at a terminal."""
    print(CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
