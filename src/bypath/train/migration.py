"""What earlier releases stored for a run, in today's form. This is the only place that knows of older versions."""

from typing import Any

from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.tokenizer import read_tokenizer

STATE_VERSION = 4
# How the runs went whose settings lack these.
IMPLIED_SETTINGS = {
    "conversations": False,
    "copying_start": False,
    "planner": "learned",
    "whole_experts": False,
    "lora": None,
}
RETIRED_SETTINGS = ("data_version", "template_date")


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in (IMPLIED_SETTINGS | settings).items() if key not in RETIRED_SETTINGS}


def migrate(run: dict[str, Any]) -> dict[str, Any]:
    """`run` is the metadata of a state file.

    Before version 4, a run had no hashes of its files. It had those of their text as it was then read, and tidied.
    """
    if run["version"] >= STATE_VERSION:
        return run | {"settings": migrate_settings(run["settings"])}
    *texts, tokenizer = run["hashes"]
    return {
        "version": STATE_VERSION,
        "clock": run["clock"],
        "settings": migrate_settings(run["settings"]),
        "hashes": {"texts": texts, "tokenizer": tokenizer},
        # The first release gave a document no BOS, and a chat a second end token, which no hash shows.
        "is_of_first_release": run["settings"].get("data_version", 1) == 1,
    }


def migrate_tokenizer(folder: Snapshot, vocab_size: int) -> Snapshot:
    """The first release did not read the older files beside a tokenizer, so its model has no rows for their tokens."""
    if read_tokenizer(folder).get_vocab_size() > vocab_size:
        folder.forget("special_tokens_map.json", "added_tokens.json")
    return folder
