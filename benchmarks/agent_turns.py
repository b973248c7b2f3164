"""The wait for an agent's first token: in its first turn, in its second, and in its third after a restart."""

import json
import tempfile
import time
from pathlib import Path

from harness import Table, new_parser
from serving_load import CHAT, posted, serving

from bypath.checkpoint.source import open_source
from bypath.checkpoint.tokenizer import read_tokenizer

MODEL, MOST_SHARE = "ibm-granite/granite-3.1-1b-a400m-instruct", 0.05


def turn(port, messages, question):
    """It adds the question and the answer. Returns the seconds to the first token, and the usage."""
    messages.append({"role": "user", "content": question})
    body = {"messages": messages, "max_tokens": 32, "temperature": 0, "logprobs": True, "stream": True}
    began, seconds, answer = time.perf_counter(), None, ""
    with posted(port, body | {"stream_options": {"include_usage": True}}, CHAT) as connection:
        for line in (each for each in connection.getresponse() if each.startswith(b"data: {")):
            chunk = json.loads(line.removeprefix(b"data: "))
            answer += "".join(choice["delta"].get("content", "") for choice in chunk["choices"])
            seconds = seconds or (time.perf_counter() - began if answer else None)
    messages.append({"role": "assistant", "content": answer})
    return seconds, chunk["usage"]


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--text", type=Path, required=True, help="Its start is the system prompt.")
    parser.add_argument("--tokens", type=int, default=16_000)
    parser.add_argument("--memory", default="6GB")
    arguments = parser.parse_args()
    tokenizer, text = read_tokenizer(open_source(arguments.model)), arguments.text.read_text()[: 10 * arguments.tokens]
    messages = [{"role": "system", "content": tokenizer.decode(tokenizer.encode(text).ids[: arguments.tokens])}]
    with tempfile.TemporaryDirectory() as folder:
        flags, turns = ["--memory", arguments.memory, "--save-prefixes", folder], {}
        with serving(arguments.model, *flags) as (_, port):
            turn(port, [], "Hello.")  # the weights come into memory
            turns["First"] = turn(port, messages, "What is this text about?")
            turns["Second"] = turn(port, messages, "Who is named first?")
        with serving(arguments.model, *flags) as (_, port):
            turns["Third, after a restart"] = turn(port, messages, "And who is named last?")
    table = Table("agent_turns", arguments, "Turn", "Prompt", "Cached", "First token, seconds", "Of the first turn's")
    shares = [seconds / turns["First"][0] for seconds, _ in turns.values()]
    for (name, (seconds, usage)), share in zip(turns.items(), shares):
        counts = (f"{count:,}" for count in (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]))
        table.add(name, *counts, f"{seconds:.2f}", f"{share:.1%}", seconds=seconds)
    table.save()
    assert max(shares[1:]) < MOST_SHARE
