"""Our own format, which needs no translation."""

from typing import Any

from bypath.checkpoint import quantised
from bypath.checkpoint.arch.base import Architecture


class Bypath(Architecture):
    is_stock = False

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings

    def fields(self) -> dict[str, Any]:
        """Quantising belongs to the files and not to the model, which is floats again once it is loaded."""
        fields = {name: value for name, value in self.settings.items() if name != "quantised"}
        is_of_files = fields.get("format_version") in (quantised.FORMAT_VERSION, quantised.UNEVEN_VERSION)
        return fields | {"format_version": 1} if is_of_files else fields


ARCHITECTURE = Bypath
