"""`bypath generate`"""

import json
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Option

from bypath.cli import options
from bypath.errors import UsageError, log


@options.with_engine_flags
def generate(
    model: options.Model,
    engine: options.EngineOptions,
    prompt: Annotated[str | None, Option(help="Default: standard input.")] = None,
    chat: Annotated[bool, Option("--chat", help="Answer the prompt; at a terminal with none, hold a chat.")] = False,
    max_new_tokens: Annotated[int, Option(help="The longest answer.")] = 128,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(help="Sample from this many tokens only.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the fewest tokens with this probability.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end of the text.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Continue a prompt, or answer it."""
    from bypath.engine.api import Engine
    from bypath.engine.encoder import Prompt

    llm = Engine(model, **engine)

    def answer(request: Prompt) -> str:
        stream = llm.stream(request, max_new_tokens, temperature, seed, ignore_eos, top_k=top_k, top_p=top_p)
        echo = "" if chat else request
        try:
            while True:
                text = next(stream)
                if not as_json:
                    options.show_text(f"{echo}{text}")
                    echo = ""
        except StopIteration as end:
            completion = end.value
        options.show_text(f"{json.dumps(asdict(completion)) if as_json else echo}\n")
        stats = completion.stats
        if experts := stats["experts"]:
            log.info(f"The plan: expert{'s' * (len(experts) > 1)} {', '.join(map(str, experts))}.")
        if stats["adapter"]:
            log.info(f"The adapter: {stats['adapter']}.")
        if (tokens := stats["new_tokens"]) > 1:
            log.info(f"{tokens} tokens, {(tokens - 1) / stats['decode_seconds']:,.0f} a second.")
        return completion.text

    if prompt is not None or not sys.stdin.isatty():
        text = read_input(is_message=chat) if prompt is None else prompt
        answer(llm.chat_prompt([{"role": "user", "content": text}]) if chat else text)
    elif not chat:
        raise UsageError("Give the text to continue with --prompt, or pipe it in.")
    else:
        messages = []
        while line := _ask():
            messages.append({"role": "user", "content": line})
            messages.append({"role": "assistant", "content": answer(llm.chat_prompt(messages))})


def read_input(is_message: bool) -> str:
    """The newline that ends a message is no part of it."""
    with open(sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False) as stream:
        return stream.read().removesuffix("\n" * is_message)


def _ask() -> str:
    """An empty line or the end of input ends the chat."""
    print("> ", end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline().removesuffix("\n")
    return line if line.strip() else ""
