"""The one error that stands for a user's mistake, the checks that raise it, and the log."""

import logging
import math
import re
from collections.abc import Collection
from functools import partial
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Annotated, Any, Literal, get_args, get_origin

CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # neither data nor a model may steer the terminal
EXTRAS = {
    "train": ("torch", "transformers", "accelerate", "datasets", "peft"),
    "eval": ("lm_eval",),
}  # what each installs


class UsageError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits with 2."""

    def __str__(self) -> str:
        return printable(super().__str__())


def printable(text: str) -> str:
    """Messages quote strangers' files, so control characters are spelled out."""
    return CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)


def _printable_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log = logging.getLogger("bypath")
log.addFilter(_printable_record)


def check_integer(name: str, value: Any, least: int = 1, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise UsageError(f"{name} must be a whole number {bounds}, not {value!r}.")


def check_number(name: str, value: Any, *, positive: bool = False, most: float = math.inf) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not 0 <= value <= most or (positive and value == 0):
        bounds = ("above 0" if positive else "of at least 0") + ("" if most == math.inf else f" and at most {most}")
        raise UsageError(f"{name} must be a number {bounds}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise UsageError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")


Count = Annotated[int, check_integer]
CountOrZero = Annotated[int, partial(check_integer, least=0)]
NonNegative = Annotated[float, check_number]
Positive = Annotated[float, partial(check_number, positive=True)]
Share = Annotated[float, partial(check_number, most=1)]
PositiveShare = Annotated[float, partial(check_number, positive=True, most=1)]
Flag = Annotated[bool, partial(check_choice, choices=(True, False))]


def check_fields(record: object, declared_by: type) -> None:
    """Check each field whose type is a `Literal`, or is `Annotated` with its check as those above are."""
    for name, kind in declared_by.__annotations__.items():
        value = getattr(record, name, None)
        if type(None) in get_args(kind):  # as in `Count | None`
            kind = None if value is None else get_args(kind)[0]
        if get_origin(kind) is Literal:
            check_choice(name, value, get_args(kind))
        elif get_origin(kind) is Annotated:
            get_args(kind)[1](name, value)


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeError as error:
        raise UsageError(f"The text is not valid Unicode: {error}.") from error


def some_names(names: Collection[str], most: int = 8) -> str:
    return ", ".join(sorted(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def require_extra(extra: str, work: str = "This") -> None:
    if missing := [module for module in EXTRAS[extra] if find_spec(module) is None]:
        raise UsageError(f"{work} needs {missing[0]}. In your clone of Bypath, run: pip install '.[{extra}]'")
