"""Messages in OpenAI's forms, made into the form that chat templates read."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from itertools import takewhile
from typing import Any

from bypath.checkpoint.reasoning import FIELDS
from bypath.errors import UsageError

Message = dict[str, Any]
GRANITE_CALL, HERMES_OPEN, HERMES_CLOSE = "<|tool_call|>", "<tool_call>", "</tool_call>"
LFM2_OPEN, LFM2_CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"
SHORT_ID = 9
OLDER_ROLES = {"developer": "system", "function": "tool"}
TOOLS_OPENING = "You may call these tools:\n<tools>\n"
TOOLS_CLOSING = (
    '</tools>\nWrite each call as <tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'
)


def standard_message(message: Any) -> Message:
    """Its content is one string, the arguments of its calls are objects, and its reasoning has each usual name."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise UsageError(f'Each message must be an object with a "role" and a "content", not {str(message)[:40]}.')
    standard = {
        key: value for key, value in message.items() if value is not None and key not in ("tool_calls", "function_call")
    }
    standard["role"] = OLDER_ROLES.get(message["role"], message["role"])
    content, thoughts = message.get("content"), []
    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in FIELDS]
        content = [part for part in content if not isinstance(part, dict) or part.get("type") not in FIELDS]
    standard["content"] = content_text(content)
    if found := [standard[name] for name in FIELDS if name in standard] + [thoughts] * bool(thoughts):
        reasoning = content_text(next(filter(None, found), ""))
        standard |= {"thinking": standard.get("thinking") or reasoning, "reasoning_content": reasoning}
    older = message.get("function_call")
    if calls := message.get("tool_calls") or ([older] if older else None):
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise UsageError(f"tool_calls must be a list of objects, not {str(calls)[:40]}.")
        standard["tool_calls"] = [_standard_call(call) for call in calls]
    return standard


def content_text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise UsageError(f"A message's content must be text or a list of text parts, not {str(part)[:40]}.")
    return "\n".join(part["text"] for part in parts)


def with_calls_as_text(message: Message, opener: str) -> Message:
    """For a template that ignores tool_calls. They are written in the convention that has this opener."""
    if "tool_calls" not in message:
        return message
    calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
    if opener == GRANITE_CALL:
        text = message["content"] + GRANITE_CALL + _json(calls)
    elif opener == LFM2_OPEN:
        text = f"{message['content']}{LFM2_OPEN}[{', '.join(_python_call(**call) for call in calls)}]{LFM2_CLOSE}"
    else:
        lines = [message["content"], *(f"{HERMES_OPEN}\n{_json(call)}\n{HERMES_CLOSE}" for call in calls)]
        text = "\n".join(filter(None, lines))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}


def as_user_messages(messages: list[Message], numbers: Collection[int]) -> list[Message]:
    """For a template that drops these system and tool messages. Each joins the user's messages beside it."""
    turns: list[Message] = []
    for number, message in enumerate(messages):
        if number in numbers:
            wrapped = f"{RESULT_OPEN}\n{message['content']}\n{RESULT_CLOSE}"
            message = {"role": "user", "content": wrapped if message["role"] == "tool" else message["content"]}
        if turns and turns[-1]["role"] == message["role"] == "user" and (number in numbers or number - 1 in numbers):
            message = message | {"content": turns.pop()["content"] + "\n\n" + message["content"]}
        turns.append(message)
    return turns


def with_tools_as_text(messages: list[Message], tools: list[Any]) -> list[Message]:
    """For a template that ignores tools. They end the system message."""
    text = TOOLS_OPENING + "".join(_json(tool) + "\n" for tool in tools) + TOOLS_CLOSING
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": messages[0]["content"] + "\n\n" + text}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """For Mistral's templates, which take only ids of nine letters and digits."""

    def short(given: Any) -> str:
        is_short = isinstance(given, str) and len(given) == SHORT_ID and given.isalnum()
        return given if is_short else hashlib.sha256(ascii(given).encode()).hexdigest()[:SHORT_ID]

    return [
        message
        | ({"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else {})
        | {key: [call | {"id": short(call.get("id"))} for call in message[key]] for key in {"tool_calls"} & {*message}}
        for message in messages
    ]


def with_words_as_reasoning(messages: list[Message]) -> list[Message]:
    """For gpt-oss's and Gemma's templates, which have one place for all that stands before a call."""
    return [
        message
        | {"content": ""}
        | dict.fromkeys(FIELDS, f"{message.get('thinking', '')}\n\n{message['content']}".strip())
        if "tool_calls" in message and message["content"]
        else message
        for message in messages
    ]


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """For gpt-oss's and Llama's templates. Each further call gets a turn of its own, just before its result."""
    turns, waiting = list[Message](), list[Any]()
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            ids = [
                each.get("tool_call_id") for each in takewhile(lambda each: each["role"] == "tool", messages[at + 1 :])
            ]
            waiting = sorted(calls, key=lambda call: [*ids, call.get("id")].index(call.get("id")))
            message, waiting = (
                (message | {"tool_calls": waiting[:1]}, waiting[1:]) if ids[len(calls) - 1 :] else (message, [])
            )
        elif waiting and turns[-1]["role"] == "tool":
            turns.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]})
        turns.append(message)
    return turns


def with_alternating_roles(messages: list[Message]) -> list[Message]:
    """For Mistral's templates. An empty answer goes, and a user's message joins a message or a result before it."""
    turns: list[Message] = []
    for message in messages:
        if message["role"] == "user" and turns and turns[-1]["role"] in ("user", "tool"):
            turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}\n\n{message['content']}"}
        elif message["role"] != "assistant" or message["content"] or "tool_calls" in message:
            turns.append(message)
    return turns


def with_results_from_the_user(messages: list[Message]) -> list[Message]:
    """For Gemma 3's template, which takes only the user and the model, in turns."""
    return as_user_messages(messages, {at for at, message in enumerate(messages) if message["role"] == "tool"})


def with_descriptions(tools: Any) -> Any:
    """For gpt-oss's template, which needs one for each tool."""
    if not isinstance(tools, list):
        return tools
    return [
        tool | {"function": tool["function"] | {"description": tool["function"].get("description") or ""}}
        if isinstance(tool, dict) and isinstance(tool.get("function"), dict)
        else tool
        for tool in tools
    ]


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """For a template that takes one only at the start. Those there are joined, and later ones become the user's."""
    leading = [*takewhile(lambda message: message["role"] == "system", messages)]
    first = [leading[0] | {"content": "\n\n".join(each["content"] for each in leading)}] if leading else []
    rest = messages[len(leading) :]
    return first + as_user_messages(rest, [at for at, message in enumerate(rest) if message["role"] == "system"])


def _standard_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments: Any = next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), {})
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model's own broken call stays as it wrote it
            arguments = json.loads(arguments)
    return {"type": "function"} | call | {"function": {"name": function.get("name") or "", "arguments": arguments}}


def _python_call(name: str, arguments: Any) -> str:
    if not isinstance(arguments, dict):
        return f"{name}({arguments})"
    return f"{name}({', '.join(f'{key}={_json(value)}' for key, value in arguments.items())})"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def opening_of(messages: list[Message]) -> str:
    """The text of the user's first message."""
    return next((each["content"] for each in map(standard_message, messages) if each["role"] == "user"), "")
