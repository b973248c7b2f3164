"""The `bypath` command. Each subcommand imports what it needs when it runs, so `--help` answers at once."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

import bypath
from bypath.cli import bench, cache, chat, compare, convert, export, fit, generate, inspect, quantize, serve, train
from bypath.cli.eval import evaluate
from bypath.errors import UsageError, printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("train")(train.train)
app.command("compare")(compare.compare)
app.command("convert")(convert.convert)
app.command("quantize")(quantize.quantize)
app.command("export")(export.export)
app.command("eval")(evaluate)
app.command("generate")(generate.generate)
app.command("chat")(chat.chat)
app.command("serve")(serve.serve)
app.command("fit")(fit.fit)
app.command("inspect")(inspect.inspect)
app.command("bench")(bench.bench)
app.command("cache")(cache.cache)


def _show_version(asked: bool) -> None:
    if asked:
        print(bypath.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train, convert and run language models that spend compute only where it is needed."""


class _Messages(logging.Handler):
    """Looks stderr up for each message, since a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        print(("Warning: " if record.levelno > logging.INFO else "") + record.getMessage(), file=sys.stderr)


def _show_messages() -> None:
    log = logging.getLogger("bypath")
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def main(arguments: list[str] | None = None) -> None:
    _show_messages()
    if not sys.stderr.isatty():  # other libraries would draw their progress bars into the log
        for name in ("TQDM_DISABLE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
            os.environ.setdefault(name, "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    try:
        app(arguments, prog_name="bypath")
    except (UsageError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
