"""A base model's name and licence, for the card of what is made from it."""

import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import ModelCard

from bypath.checkpoint.adapters.folder import AdapterFolder, first_adapter
from bypath.checkpoint.hub import HUB_ID, HubName, download
from bypath.checkpoint.source import Source
from bypath.errors import UsageError
from bypath.model.card import Origin

NOTICES = ["LICEN[CS]E*", "NOTICE*"]


def read_origin(source: Source, folder: Path) -> Origin:
    """A local model passes on the hub id that its own card names."""
    if folder.resolve() != (local := Path(source).expanduser()).resolve() and (adapter := first_adapter(local)):
        source = AdapterFolder(adapter).settings["base_model_name_or_path"]
    on_hub = None if Path(source).expanduser().exists() else HubName.parse(source)
    if folder.is_file():
        from bypath.checkpoint.gguf.importer import read_licence

        licence = {name: " ".join(value.split()) for name, value in read_licence(folder).items()}
        return Origin(derived=True, hub_id=on_hub.repo if on_hub else None, licence=licence, card_read=bool(licence))
    if on_hub:
        with suppress(Exception):  # offline, the weights may be here without the card
            download(on_hub.repo, folder.name, ["README.md", *NOTICES])  # a snapshot's name is its revision
    card = _card_fields(folder / "README.md")
    fields = {name: " ".join(value.split()) for name, value in (card or {}).items() if isinstance(value, str)}
    if card and isinstance(licences := card.get("license"), list) and licences:
        fields["license"] = ", ".join(" ".join(str(each).split()) for each in licences)
    base = on_hub.repo if on_hub else fields.get("base_model", "")
    return Origin(
        derived=True,
        hub_id=base if HUB_ID.fullmatch(base) else None,
        licence={name: fields[name] for name in ("license", "license_name", "license_link") if name in fields},
        notices={path.name: path.read_bytes() for each in NOTICES for path in folder.glob(each) if path.is_file()},
        card_read=card is not None,
    )


def own_code(source: Source, folder: Path, auto_map: object) -> dict[str, bytes]:
    """The Python files that a config's `auto_map` names, and those that they import. They are copied, never run."""
    if not isinstance(auto_map, dict) or not auto_map:
        return {}
    if not Path(source).expanduser().exists() and (on_hub := HubName.parse(source)):
        with suppress(Exception):  # offline, they may be here already
            download(on_hub.repo, folder.name, ["*.py"])
    # A name with -- in it is of another repository's code, which transformers fetches itself.
    wanted, code = re.findall(r"'(\w+)\.\w+'", str([*auto_map.values()])), {}
    while wanted:
        if (name := f"{wanted.pop()}.py") in code:
            continue
        if not (folder / name).is_file():
            raise UsageError(f"The auto_map of {source} needs {name}, which is not there. Add it, or remove auto_map.")
        code[name] = (folder / name).read_bytes()
        wanted += [each.decode() for each in re.findall(rb"(?m)^\s*from \.(?:\s+import\s+)?(\w+)", code[name])]
    return code


def _card_fields(card: Path) -> dict[str, object] | None:
    """None if there is no card, or it cannot be read."""
    with suppress(Exception):  # YAML's errors are its own
        text = card.read_text(encoding="utf-8-sig")
        return ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.lstrip().startswith("---") else {}
    return None
