"""`bypath serve`"""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from bypath.cli import options
from bypath.errors import UsageError, check_integer


@partial(options.with_engine_flags, requests_choose=True)
def serve(
    model: options.Model,
    engine: options.EngineOptions,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free one.")] = 8000,
    api_key: Annotated[str | None, Option(help="Ask clients for this key. Default: BYPATH_API_KEY.")] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let this site's pages use the server; repeatable.")
    ] = None,
    name: Annotated[str | None, Option(help="The model's id. Default: its hub id, or its folder's name.")] = None,
    expert: Annotated[
        str | None, Option(metavar="NAME", help="What the model's own id runs. Default: its plan.")
    ] = None,
    max_queue: Annotated[int, Option(help="The most choices that may be running or waiting.")] = 128,
    keep_chats: Annotated[int, Option(help="How many finished requests the prefix cache keeps.")] = 64,
    cache_mb: Annotated[int | None, Option(help="For the KV cache. Default: what --memory leaves.")] = None,
    save_prefixes: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the prefix cache there across restarts. It holds the prompts.")
    ] = None,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs, with a chat page."""
    check_integer("--max-queue", max_queue)
    check_integer("--keep-chats", keep_chats, least=0)
    engine["cache_bytes"] = options.megabytes("--cache-mb", cache_mb)
    api_key = os.environ.get("BYPATH_API_KEY") if api_key is None else api_key  # Typer would take empty for unset
    if api_key is not None and (not api_key or api_key != api_key.strip() or not api_key.isprintable()):
        raise UsageError(
            "The API key is empty, or has spaces at its ends or a control character. Check BYPATH_API_KEY."
        )
    from bypath.checkpoint.source import model_name
    from bypath.engine.runtime import Runtime
    from bypath.engine.saved_prefixes import prepare_folder
    from bypath.serve import run
    from bypath.serve.origins import named_origin

    origins = [named_origin(each) for each in allow_origin or ()]
    if save_prefixes:  # before the model, which takes long to start
        prepare_folder(save_prefixes := save_prefixes.expanduser())
    with run.listen(host, port) as listener:
        runtime = Runtime(model, cached_prefixes=keep_chats, draft="auto", **engine)
        run.serve(listener, runtime, name or model_name(model), api_key, max_queue, origins, save_prefixes)
