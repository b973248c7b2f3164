"""A base model's name and licence, for the card of what is made from it."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import ModelCard

from bypath.checkpoint.source import Source, find_folder
from bypath.errors import UsageError
from bypath.model.card import Origin

NOTICES = ["LICEN[CS]E*", "NOTICE*"]


def read_origin(source: Source, folder: Path) -> Origin:
    """A local model passes on the hub id that its own card names."""
    from_hub = Path(source).expanduser() != folder
    if from_hub:
        with suppress(UsageError):  # offline, the weights may be here without the card
            find_folder(source, folder.name, ["README.md", *NOTICES])  # a snapshot's name is its revision
    fields = {name: value for name, value in _card_fields(folder / "README.md").items() if isinstance(value, str)}
    base = str(source) if from_hub else fields.get("base_model", "")
    return Origin(
        derived=True,
        hub_id=base if base.count("/") == 1 and base[0].isalnum() else None,
        licence={name: fields[name] for name in ("license", "license_name", "license_link") if name in fields},
        notices={path.name: path.read_bytes() for each in NOTICES for path in folder.glob(each) if path.is_file()},
    )


def _card_fields(card: Path) -> dict[str, object]:
    with suppress(Exception):  # a card that cannot be read states nothing, and YAML's errors are its own
        if (text := card.read_text(encoding="utf-8-sig")).lstrip().startswith("---"):
            return ModelCard(text, ignore_metadata_errors=True).data.to_dict()
    return {}
