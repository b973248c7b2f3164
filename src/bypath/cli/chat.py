"""`bypath chat`"""

import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, secho

from bypath.cli import options
from bypath.cli.generate import read_input
from bypath.errors import CONTROL_CHARACTERS, UsageError, log

if TYPE_CHECKING:
    from bypath.engine.conversation import Conversation
    from bypath.engine.text import TextGeneration


HELP = (
    "Enter sends, and Alt-Enter starts a line. Ctrl-C stops an answer. /reset forgets the chat. /exit or Ctrl-D ends."
)
STORED_SETTINGS = ("temperature", "top_k", "top_p", "min_p")


@options.with_engine_flags
def chat(
    model: options.Model,
    engine: options.EngineOptions,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt. Default: the model's.")] = None,
    max_new_tokens: Annotated[int, Option(help="The longest answer.")] = 2048,
    temperature: Annotated[float | None, Option(help="Default: the model's generation_config.json, or 0.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many tokens only.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the fewest tokens with this probability.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    think: Annotated[bool | None, Option("--think/--no-think", help="Reason first. Default: the template's.")] = None,
) -> None:
    """Hold a conversation at the terminal, or answer what is piped in."""
    from bypath.checkpoint.chat import chat_template
    from bypath.checkpoint.source import find_source, generation_settings
    from bypath.engine.adapters import with_lent_template
    from bypath.engine.conversation import Conversation
    from bypath.engine.runtime import Runtime
    from bypath.engine.sampling import SamplingParams

    folder = (found := find_source(model)).folder
    chat_template(with_lent_template(folder, engine["adapters"]))  # a base model is refused before any download
    given: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    given = {key: each for key, each in given.items() if each is not None}
    params = SamplingParams(max_new_tokens, **_stored_fields(generation_settings(folder)) | given)
    piped = None if sys.stdin.isatty() else read_input(is_message=True)
    if piped is not None and not piped.strip():
        raise UsageError("The input is empty. Pipe a message in, or run this at a terminal.")
    runtime = Runtime(found, cached_prefixes=1, draft="auto", **engine)
    conversation = Conversation(runtime, params, system, think)
    if piped:
        _answer(conversation, piped)
    else:
        _converse(conversation)


def _stored_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, a model is greedy unless its settings ask for sampling."""
    sampling = {name: stored[name] for name in STORED_SETTINGS if stored.get(name)}
    fields = {"temperature": 1.0} | sampling if stored.get("do_sample") else {}
    return fields | {"repetition_penalty": stored.get("repetition_penalty") or 1.0}


def _converse(conversation: "Conversation") -> None:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str]("> ", key_bindings=keys, output=create_output(always_prefer_tty=True))
    log.info(HELP)
    while True:
        try:
            command = (message := session.prompt()).strip()
            if command in ("/exit", "/quit"):
                return
            if command == "/help":
                log.info(HELP)
            elif command == "/reset":
                conversation.turns.clear()
                log.info("The chat starts again.")
            elif command:
                _answer(conversation, message)
        except EOFError:
            return
        except KeyboardInterrupt:
            continue
        except UsageError as error:
            print(f"Error: {error}", file=sys.stderr)


def _answer(conversation: "Conversation", message: str) -> None:
    request = conversation.request(message)
    is_reasoning = False
    try:
        with closing(conversation.answer(message, request)) as deltas:
            for delta in deltas:
                # Reasoning goes to standard error, so that a pipe gets the answer alone.
                if delta.reasoning:
                    _show_reasoning("Thinking: " * (not is_reasoning) + delta.reasoning)
                if delta.text and (is_reasoning or delta.reasoning):
                    _show_reasoning("\n\n")
                is_reasoning = not delta.text and bool(is_reasoning or delta.reasoning)
                options.show_text(delta.text)
    finally:
        print(flush=True)
    log.info(_summary(request))


def _show_reasoning(text: str) -> None:
    secho(CONTROL_CHARACTERS.sub("", text), dim=True, nl=False, err=True)


def _summary(request: "TextGeneration") -> str:
    tokens, seconds = request.predicted, request.finished_at - request.first_at
    return (
        f"[{tokens:,} tokens{', cut short' if request.finish_reason == 'length' else ''}"
        + (f", {(tokens - 1) / seconds:,.0f} a second" if tokens > 1 else "")
        + f"; the first after {request.first_at - request.created_at:.2f} s"
        + f"; {request.cached_tokens:,} of {len(request.prompt):,} in the prefix cache"
        + (f"; the adapter {request.expert.name}]" if request.expert.name else "]")
    )
