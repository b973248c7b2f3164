"""Neither a model nor a file steers the terminal, and a log gets no progress bar."""

import json

from scripted import text_model
from support import new_model, run_python

from bypath.engine.text import TextGeneration

CLEAR = "\x1b[2J"


def test_a_models_control_characters_reach_a_pipe_and_no_terminal(command, monkeypatch):
    monkeypatch.setattr(TextGeneration, "_text_of", lambda *_: CLEAR)
    for is_terminal in (False, True):
        monkeypatch.setattr("sys.stdout.isatty", lambda answer=is_terminal: answer)
        printed = command("generate", text_model("byte level"), "--prompt=a", "--max-new-tokens=1", "--ignore-eos").out
        assert printed == ("a[2J\n" if is_terminal else f"a{CLEAR}\n")


def test_errors_and_warnings_spell_out_a_files_control_characters(command, trained_dense, tmp_path):
    for record, status in (({CLEAR: 1, "b": 2}, 2), ({CLEAR: 1, "text": "A heron. " * 40}, 0)):
        (tmp_path / "a.jsonl").write_text(json.dumps(record))
        said = command("eval", trained_dense, f"--data={tmp_path / 'a.jsonl'}", status=status).err
        assert "\\x1b[2J" in said and "\x1b" not in said


def test_a_redirected_log_gets_no_progress_bar(tmp_path):
    new_model("dense").save_pretrained(tmp_path)
    script = f"""
        import contextlib, io, bypath.progress
        from bypath.cli import main
        bypath.progress.DELAY_SECONDS = 0
        with contextlib.redirect_stderr(log := io.StringIO()), contextlib.suppress(SystemExit):
            try:
                main(["bench", {str(tmp_path)!r}, "--repeats=1", "--json"])
            finally:
                from tqdm import tqdm
                list(tqdm(range(3)))  # as another library would
        print("Packing the" in log.getvalue(), "\\r" in log.getvalue())
    """
    assert run_python(script).endswith("True False")
