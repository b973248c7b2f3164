"""A base model's name and licence, for the card of what is made from it."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import ModelCard

from bypath.checkpoint.source import Source, download
from bypath.model.card import Origin

NOTICES = ["LICEN[CS]E*", "NOTICE*"]


def read_origin(source: Source, folder: Path) -> Origin:
    """A local model passes on the hub id that its own card names."""
    from_hub = not Path(source).expanduser().exists()
    if from_hub:
        with suppress(Exception):  # offline, the weights may be here without the card
            download(str(source), folder.name, ["README.md", *NOTICES])  # a snapshot's name is its revision
    card = _card_fields(folder / "README.md")
    fields = {name: value for name, value in (card or {}).items() if isinstance(value, str)}
    if card and isinstance(licences := card.get("license"), list) and licences:
        fields["license"] = ", ".join(map(str, licences))
    base = str(source) if from_hub else fields.get("base_model", "")
    return Origin(
        derived=True,
        hub_id=base if base.count("/") == 1 and base[0].isalnum() else None,
        licence={name: fields[name] for name in ("license", "license_name", "license_link") if name in fields},
        notices={path.name: path.read_bytes() for each in NOTICES for path in folder.glob(each) if path.is_file()},
        card_read=card is not None,
    )


def _card_fields(card: Path) -> dict[str, object] | None:
    """None if there is no card, or it cannot be read."""
    with suppress(Exception):  # YAML's errors are its own
        text = card.read_text(encoding="utf-8-sig")
        return ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.lstrip().startswith("---") else {}
    return None
