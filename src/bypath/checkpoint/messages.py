"""Messages in OpenAI's forms, made into the form that chat templates read."""

import json
from contextlib import suppress
from typing import Any

from bypath.errors import UsageError

Message = dict[str, Any]
GRANITE_CALL = "<|tool_call|>"
TOOLS_OPENING = "You may call these tools:\n<tools>\n"
TOOLS_CLOSING = (
    '</tools>\nWrite each call as <tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'
)


def standard_message(message: Any) -> Message:
    """Its content is one string, and the arguments of its tool calls are objects."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise UsageError(f'Each message must be an object with a "role" and a "content", not {str(message)[:40]}.')
    standard = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    standard["role"] = "system" if message["role"] == "developer" else message["role"]
    standard["content"] = content_text(message.get("content"))
    if calls := message.get("tool_calls"):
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


def with_calls_as_text(message: Message, granite: bool) -> Message:
    """For a template that ignores tool_calls. They are written in Granite's convention, or else in Hermes's."""
    if "tool_calls" not in message:
        return message
    calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
    if granite:
        text = message["content"] + GRANITE_CALL + _json(calls)
    else:
        lines = [message["content"], *(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)]
        text = "\n".join(filter(None, lines))
    return message | {"content": text}


def with_tools_as_text(messages: list[Message], tools: list[Any]) -> list[Message]:
    """For a template that ignores tools. They end the system message."""
    text = TOOLS_OPENING + "".join(_json(tool) + "\n" for tool in tools) + TOOLS_CLOSING
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": messages[0]["content"] + "\n\n" + text}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _standard_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):  # a model's own broken call stays as it wrote it
            arguments = json.loads(arguments)
    return {"type": "function"} | call | {"function": {"name": function.get("name") or "", "arguments": arguments}}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
