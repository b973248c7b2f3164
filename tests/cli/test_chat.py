"""`bypath chat`, through a pseudo-terminal and a pipe, and the conversation behind it."""

import os
import re
import signal
import subprocess
import sys
from functools import partial
from itertools import pairwise

import pexpect
import pytest
from scripted import endless_model, script, text_model
from support import prose
from turn_styles import styled_model

import bypath
from bypath.engine.conversation import Conversation
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError

COMMAND = [sys.executable, "-m", "bypath", "chat", "--threads", "1"]
SUMMARY = r"\[([\d,]+) tokens.*?; ([\d,]+) of ([\d,]+) in the prefix cache\]"


@pytest.fixture(scope="module")
def model():
    return endless_model()


def at_terminal(model, *flags):
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    arguments = [*COMMAND[1:], str(model), *flags]
    # A run in the background ignores Ctrl-C, and would pass that on.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return pexpect.spawn(COMMAND[0], arguments, env=environment, encoding="utf-8", timeout=200, preexec_fn=heed_ctrl_c)


def send(terminal, keys):
    terminal.expect_exact("\x1b[?2004h")  # the prompt turns on bracketed paste when it is ready
    terminal.send(keys)


def turn(terminal, keys):
    """The tokens of the answer, those of the prompt that were cached, and all those of the prompt."""
    send(terminal, keys)
    terminal.expect(SUMMARY)
    return [int(each.replace(",", "")) for each in terminal.match.groups()]


def test_a_conversation_at_a_terminal(model):
    def length(text):
        return len(engine.chat_prompt([{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]))

    engine = bypath.Engine(model, threads=1, context=2000)
    with at_terminal(model, "--system", "Be brief.", "--max-new-tokens", "9", "--context", "2000") as terminal:
        assert turn(terminal, "Zoë 東京\r") == [9, 0, length("Zoë 東京")]
        _, cached, prompt = turn(terminal, "/usr/bin?\r")
        assert length("Zoë 東京") <= cached < prompt
        for keys, text in [("\x1b[200~one\r\ntwo\x1b[201~\r", "one\ntwo"), ("a\x1b\rb\r", "a\nb")]:
            send(terminal, "/reset\r")
            assert turn(terminal, keys)[2] == length(text)
        send(terminal, "/reset\r")
        assert turn(terminal, "\x1b[A\x1b[A\r")[2] == length("a\nb")
        send(terminal, f"\x1b[200~{'🏮' * 2000}\x1b[201~\r")
        terminal.expect("Error: .*Shorten it")
        assert turn(terminal, "b\r")[1] >= length("a\nb")
        send(terminal, "\x04")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0


def test_ctrl_c_stops_the_answer_and_not_the_program(model):
    with at_terminal(model, "--max-new-tokens", "40000", "--temperature", "2", "--seed", "0") as terminal:
        send(terminal, "half a thought\x03")
        for _ in range(2):
            send(terminal, "Go on\r")
            terminal.expect_exact("\x1b[?2004l")
            terminal.expect(re.compile(".{400}", re.DOTALL))
            assert "\x1b" not in terminal.after[100:]  # though the model draws from every byte
            terminal.sendintr()
        send(terminal, "/exit\r")
        assert len(terminal.before) < 15_000  # the answer did not run to its end
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0 and "Traceback" not in terminal.before


def test_a_pipe_is_one_message_and_its_answer_is_long(model):
    piped = "\ufeffZoë\r\n/reset\r\n".encode()
    done = subprocess.run([*COMMAND, model, "--context", "400"], input=piped, capture_output=True, check=True)
    expected = bypath.Engine(model, threads=1, context=400).chat([{"role": "user", "content": "Zoë\n/reset"}])
    assert done.stdout.decode() == expected.text + "\n"
    assert len(expected.token_ids) > 300


def test_a_model_with_no_template_is_refused(command, trained):
    assert "no chat template" in command("chat", trained, status=2).err


def test_a_turn_reads_only_what_is_new_and_old_turns_leave_in_large_steps(monkeypatch):
    runtime = Runtime(text_model("byte level"), threads=1, context=1000, cached_prefixes=1)
    conversation, read, kept = Conversation(runtime, bypath.SamplingParams(100), "Be brief."), [], []
    script(runtime, monkeypatch, "The miller mends.")
    for number in range(40):
        request = conversation.request(question := prose(1, number))
        assert "".join(delta.text for delta in conversation.answer(question, request)) == "The miller mends."
        assert runtime.encoder.tokenizer.decode(request.prompt).startswith("system\nBe brief.")
        read.append(len(request.prompt) - request.cached_tokens)
        kept.append(len(conversation.turns))
    drops = [after <= before for before, after in pairwise(kept)]
    assert 2 <= sum(drops) <= 6 and conversation.turns[-1][0] == question
    assert max(count for count, dropped in zip(read[1:], drops) if not dropped) < 80
    with pytest.raises(UsageError, match="Shorten"):
        conversation.request("🏮" * 1000)
    assert len(conversation.turns) == kept[-1]


def test_reasoning_goes_to_standard_error_and_can_be_turned_off(command, monkeypatch, tmp_path):
    def answer(*flags):
        with (tmp_path / "asked.txt").open() as asked:
            monkeypatch.setattr(sys, "stdin", asked)
            return command("chat", styled_model("qwen xml"), "--threads=1", *flags)

    def scripted_start(runtime, *arguments, **options):
        start(runtime, *arguments, **options)
        script(runtime, monkeypatch, "Hm.\x1b[2J</think>Booked.")

    start = Runtime.__init__
    (tmp_path / "asked.txt").write_text("Book a trip.")
    monkeypatch.setattr(Runtime, "__init__", scripted_start)
    printed = answer()
    assert (printed.out, "Thinking: Hm." in printed.err, "\x1b[2J" in printed.err) == ("Booked.\n", True, False)
    assert "Thinking" not in answer("--no-think").err
