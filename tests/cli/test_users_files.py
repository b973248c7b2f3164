"""No command loses or changes a file that it did not write, whatever that file is called."""

import resource
import shutil

import pytest
from support import GOLDEN, new_model, saved_model, tiny_flags

from bypath.cli import main
from bypath.errors import UsageError
from bypath.files import remove_dead_temps, temp_name
from bypath.outputs import claimed_file, claimed_folder, new_model_in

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
        "convert": ["convert", trained_dense, f"--data={text_file}", "--depth=0.7"],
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
    (tmp_path / temp_name("0" * 16)).touch()
    remove_dead_temps(tmp_path)
    assert {name: (tmp_path / name).read_bytes() for name in mine} == mine
    assert sorted(path.name for path in tmp_path.glob("*.safetensors")) == [
        "model.other.safetensors",
        "model.safetensors",
    ]
    assert len(list(tmp_path.glob(".draft-*"))) == 3


def writing(name, source, text_file):
    data = [f"--data={text_file}", "--calibration-tokens=512"]
    return {
        "quantize": ["quantize", source, "--weights=int4", *data],
        "convert": ["convert", source, "--depth=0.7", *data],
        "hf": ["export", source, "--format=hf"],
        "gguf": ["export", source, "--format=gguf"],
        "inspect": ["inspect", source, "--prompt=A", "--threads=1"],
        "train": ["train", f"--from={source}", data[0], "--steps=1", "--device=cpu"],
        "compare": ["compare", *tiny_flags(text_file), f"--tokenizer={source}", "--steps=1", "--resume"],
    }[name]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", ["quantize", "convert", "hf", "gguf", "inspect", "train", "compare"])
def test_out_is_judged_by_where_it_leads_and_has_one_owner(
    name, command, trained_dense, text_file, tmp_path, monkeypatch
):
    source, is_file = shutil.copytree(trained_dense, tmp_path / "model"), name in ("gguf", "inspect")
    target = "model/model.safetensors" if is_file else "model"
    (tmp_path / "link.html").symlink_to(target)
    monkeypatch.setenv("HOME", str(tmp_path))
    arguments, before = writing(name, source, text_file), contents(tmp_path)
    for out in (tmp_path / "new" / ".." / target, tmp_path / "link.html", f"~/{target}"):
        assert "--out" in command(*arguments, f"--out={out}", status=2).err
    with pytest.raises(KeyboardInterrupt), (claimed_file if is_file else claimed_folder)(tmp_path / "new" / "a.html"):
        assert "Another Bypath command" in command(*arguments, f"--out={tmp_path}/b/../new/a.html", status=2).err
        raise KeyboardInterrupt
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["quantize", "hf", "gguf", "inspect", "train"])
def test_a_full_disk_is_named_and_leaves_nothing(name, command, trained_dense, text_file, tmp_path):
    arguments, limits = writing(name, trained_dense, text_file), resource.getrlimit(resource.RLIMIT_FSIZE)
    command(*arguments, f"--out={tmp_path / 'a.html'}")  # which fills the cache
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        said = command(*arguments, f"--out={tmp_path / 'b.html'}", status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Cannot write {tmp_path / 'b.html'}" in said and ".draft-" not in said
    assert not list(tmp_path.rglob(".draft-*")) and (name == "train" or not (tmp_path / "b.html").exists())


def test_what_a_killed_command_left_goes_and_what_appears_meanwhile_stays(tmp_path):
    fill(tmp_path, [temp_name("1" * 16) + "/model.safetensors"])
    with pytest.raises(UsageError, match="would be replaced"), claimed_folder(tmp_path), new_model_in(tmp_path) as temp:
        assert list(tmp_path.iterdir()) == [temp]
        (temp / "config.json").write_text("{}")
        mine = fill(tmp_path, ["config.json"])
    with pytest.raises(UsageError, match="would be replaced"), claimed_file(tmp_path / "a.gguf") as temp_path:
        temp_path.touch()
        mine |= fill(tmp_path, ["a.gguf"])
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == mine


def test_inspect_replaces_only_its_own_page_and_a_run_stays_out_of_its_data(command, trained, tmp_path):
    arguments = ["inspect", trained, "--prompt=A", "--threads=1"]
    assert not run_among(["index.html"], tmp_path, *arguments, f"--out={tmp_path / 'index.html'}")
    assert all(run_among([], tmp_path, *arguments, f"--out={tmp_path / 'a.html'}") for _ in range(2))
    assert "reads" in command("train", *tiny_flags(tmp_path), f"--out={tmp_path}", status=2).err
