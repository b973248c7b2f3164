"""No command loses or changes a file that it did not write, whatever that file is called."""

import pytest
from support import GOLDEN, new_model, saved_model, tiny_flags

from bypath.cli import main
from bypath.files import draft_in, remove_drafts

WRITTEN = [
    *("config.json", "generation_config.json", "model.safetensors", "README.md", "LICENSE", ".gitignore"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("training/run.json", "training/metrics.jsonl", "training/state.safetensors"),
    *("comparison.json", "comparison.html", "modeling_bypath.py", "bypath_config.py"),
]
SHARDS = ["model.safetensors.index.json", "model-00001-of-00002.safetensors"]
LOOKALIKES = [".draft-1.md", ".draft-notes/a.txt", ".draft-" + "0" * 32, "training/.draft-2", "model.safetensors.bak"]
NAMES = [*WRITTEN, *SHARDS, *LOOKALIKES]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"mine": "{name}"}}\n')
    return {name: (folder / name).read_bytes() for name in names}


def run_among(names, folder, *arguments):
    """Return whether the command ran. It may refuse, but it may not touch the files."""
    mine = fill(folder, names)
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    assert exit.value.code in (0, 2)
    assert {name: (folder / name).read_bytes() for name in names} == mine
    return exit.value.code == 0


@pytest.mark.parametrize(
    "name", ["train", "train --resume", "convert", "hf", "standalone", "qmod", "quantize", "compare"]
)
def test_a_folder_of_a_users_files(name, text_file, trained_dense, tmp_path):
    arguments = {
        "train": ["train", *tiny_flags(text_file), "--steps=1"],
        "train --resume": ["train", f"--from={trained_dense}", f"--data={text_file}", "--steps=1", "--resume"],
        "convert": ["convert", trained_dense, f"--data={text_file}", "--ffn=0.5"],
        "quantize": ["quantize", trained_dense, "--weights=int4", f"--data={text_file}"],
        "hf": ["export", trained_dense, "--format=hf"],
        "standalone": ["export", trained_dense, "--format=standalone"],
        "qmod": ["export", GOLDEN / "qmod_a", "--format=qmod"],
        "compare": ["compare", *tiny_flags(text_file), "--steps=1", "--twin=depth"],
    }[name]
    ran = []
    for number, names in enumerate([NAMES, LOOKALIKES[:-1], *([each] for each in [*WRITTEN, *SHARDS, LOOKALIKES[-1]])]):
        ran.append(run_among(names, out := tmp_path / str(number), *arguments, f"--out={out}"))
        assert {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()} <= set(NAMES)
    # Only training shares a folder with other files. The other commands want an empty one.
    assert ran[:2] == [False, name.startswith("train")]


@pytest.mark.parametrize("name", ["comparison.json", "comparison.html"])
def test_a_resumed_comparison_keeps_a_users_report(name, text_file, tmp_path):
    assert not run_among(
        [name], tmp_path, "compare", *tiny_flags(text_file), "--steps=1", "--resume", f"--out={tmp_path}"
    )


def test_commands_that_write_one_file_write_no_other(trained, tmp_path):
    assert run_among(NAMES, tmp_path, "export", saved_model("dense"), "--format=gguf", f"--out={tmp_path / 'a.gguf'}")
    assert run_among(NAMES, tmp_path, "inspect", trained, "--prompt=A", "--threads=1", f"--out={tmp_path / 'a.html'}")


def test_a_save_replaces_only_the_model(tmp_path):
    mine = fill(tmp_path, set(NAMES) - {"config.json", "generation_config.json", "model.safetensors", *SHARDS})
    new_model("dense").save_pretrained(tmp_path, max_shard_size="50KB")
    new_model("dense").save_pretrained(tmp_path)
    new_model("dense").save_pretrained(tmp_path, variant="other")
    draft_in(tmp_path).touch()
    remove_drafts(tmp_path)
    assert {name: (tmp_path / name).read_bytes() for name in mine} == mine
    assert sorted(path.name for path in tmp_path.glob("*.safetensors")) == [
        "model.other.safetensors",
        "model.safetensors",
    ]
    assert len(list(tmp_path.glob(".draft-*"))) == 3
