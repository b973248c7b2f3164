"""What an adapter records of its base, and the check that a model is that base, or may be a copy of it."""

import hashlib
from contextlib import suppress
from functools import cached_property
from typing import Any

from bypath.cache import derived_folder, entry_path
from bypath.checkpoint.adapters.folder import FORMAT_VERSION, AdapterFolder
from bypath.checkpoint.arch import folder_architecture, read_architecture
from bypath.checkpoint.arch.base import SHAPE_FIELDS
from bypath.checkpoint.snapshot import Shard, Snapshot
from bypath.errors import UsageError
from bypath.files import digest_of, file_identity, read_json

HASHED_AT_ONCE = 2**22
SAME_FAMILIES = {"mistral": "llama"}  # a GGUF file does not tell them apart


class Base:
    def __init__(self, folder: Snapshot) -> None:
        self.folder, own = folder, folder_architecture(folder)
        self.config, stock = own.config, own.settings.get("stock_config")
        # What names and scales its tensors as transformers has them. A model that Bypath made from nothing has none.
        self.stock = read_architecture(stock) if stock else own if own.is_stock else None

    def record(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self._kind(), "location": self._location, "sha256": self._sha256}

    @property
    def revision(self) -> str | None:
        """If it came from the hub."""
        return self._hub_parts[1] if self._hub_parts else None

    def check(self, adapter: AdapterFolder, is_named: bool) -> None:
        """A user who names a model other than the recorded one vouches that it is a copy."""
        if not adapter.is_for_bypath_class and not self.stock and self.config.embedding_scale != 1:
            raise UsageError(
                f"{self.folder} does not say which multipliers were folded into its weights, so {adapter.path} cannot "
                "be scaled alike. Use the model that it was made from, or make it again with this release."
            )
        if not (record := adapter.record):
            return
        if (not is_named or record["location"] == self._location) and record["sha256"] != self._sha256:
            raise UsageError(
                f"{self.folder} has changed since {adapter.path} was trained on it. Restore it, or train again. "
                "To run the adapter on it all the same, name a copy of the model, beside --adapter."
            )
        ours = self._kind()
        if record["shape"] != ours["shape"] or len({record["model_type"], ours["model_type"]} - {"bypath"}) > 1:
            theirs = f"{record['model_type']} of the shape {record['shape']}"
            raise UsageError(
                f"{adapter.path} is for a {theirs}, and {self.folder} is a {ours['model_type']} of {ours['shape']}."
            )

    def _kind(self) -> dict[str, Any]:
        name = self.stock.settings["model_type"].removesuffix("_text") if self.stock else "bypath"
        shape = {field: getattr(self.config, field) for field in SHAPE_FIELDS if field != "vocab_size"}
        return {"model_type": SAME_FAMILIES.get(name, name), "shape": shape}

    @cached_property
    def _hub_parts(self) -> tuple[str, ...]:
        """The repository, the revision and any file's name, from its place in the hub's cache."""
        parts = self.folder.path.parts
        starts = (
            at for at, part in enumerate(parts[:-2]) if part.startswith("models--") and parts[at + 1] == "snapshots"
        )
        return next(((parts[at], *parts[at + 2 :]) for at in starts), ())

    @cached_property
    def _location(self) -> str:
        """A digest that is the same for all revisions."""
        return digest_of(self._hub_parts[:1] + self._hub_parts[2:] or str(self.folder.path.resolve()))

    @cached_property
    def _sha256(self) -> str:
        """Of its weights and its settings. A GGUF file holds both."""
        settings = None if self.folder.is_gguf else sorted(read_json(self.folder / "config.json").items())
        return digest_of([settings, *map(_checksum, self.folder.shards)])


def _checksum(shard: Shard) -> str:
    """Kept in the cache, since a large model takes a minute to read."""
    with suppress(OSError):
        entry = entry_path("weights", file_identity(shard.state), ".sha256")
        entry.parent.mkdir(parents=True, exist_ok=True)
        return (derived_folder(entry, lambda new: (new / "hex").write_text(_hashed(shard))) / "hex").read_text()
    return _hashed(shard)


def _hashed(shard: Shard) -> str:
    digest, piece = hashlib.sha256(), memoryview(bytearray(HASHED_AT_ONCE))
    for offset in range(0, shard.state.st_size, HASHED_AT_ONCE):
        shard.read_into(part := piece[: shard.state.st_size - offset], offset)
        digest.update(part)
    return digest.hexdigest()
