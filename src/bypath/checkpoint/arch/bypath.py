"""Our own format, which needs no translation."""

from typing import Any

from bypath.checkpoint.arch.base import Architecture


class Bypath(Architecture):
    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings

    def fields(self) -> dict[str, Any]:
        return self.settings


ARCHITECTURE = Bypath
