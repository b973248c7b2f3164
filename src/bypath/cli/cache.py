"""`bypath cache`"""

from typing import Annotated

from typer import Option

from bypath import cache as store
from bypath.cli import options
from bypath.errors import log


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete it. Whatever is running goes on unharmed.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show what the cache folder holds."""
    held_before = sum(store.usage(kind).bytes for kind in store.KINDS)
    for kind in store.KINDS if clear else ():
        if not store.clear(kind):
            log.warning(f"Keeping {kind}/, which a running Bypath command still needs.")
    parts = {kind: store.usage(kind) for kind in store.KINDS}
    folder, held = store.cache_folder(""), sum(part.bytes for part in parts.values())
    freed = max(0, held_before - held) if clear else 0

    lines = [str(folder), f"{'':<8}{'entries':>9}{'MB':>11}"]
    lines += [f"{kind:<8}{n:>9,}{size / 1e6:>11,.1f}  {store.KINDS[kind]}" for kind, (n, size) in parts.items()]
    lines.append(f"{'total':<17}{held / 1e6:>11,.1f}")
    lines.append(
        f"Freed {freed / 1e6:,.1f} MB." if clear else "All of it is made again when needed. --clear deletes it."
    )
    figures = {"folder": str(folder), "bytes": held, "freed_bytes": freed}
    options.report(figures | {"parts": {kind: part._asdict() for kind, part in parts.items()}}, as_json, lines)
