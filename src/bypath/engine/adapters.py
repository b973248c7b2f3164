"""The names that a request's `expert` may have, the plan that picks one, and the few adapters that are in memory."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from bypath.checkpoint.adapters.adapter import Adapter, AdapterLoader
from bypath.checkpoint.adapters.folder import CONFIG, UNFINISHED, expert_folders, first_adapter
from bypath.checkpoint.adapters.planner import Counts, choose
from bypath.checkpoint.snapshot import TEMPLATE_FILES, Snapshot
from bypath.checkpoint.tokenizer import template_texts
from bypath.errors import UsageError, log, some_names

MOST_LOADED = 16  # and so the most that run at once
Loaded = TypeVar("Loaded")


class ExpertError(UsageError):
    """A name that leads to no expert."""


class Expert(NamedTuple):
    """What a request runs beside the base, or in place of the model's own plan."""

    name: str | None = None
    adapter: Adapter | None = None
    number: int | None = None  # of one of the model's own experts
    is_planned: bool = False  # the prompt chose the adapter


class RoutedAdapters(NamedTuple):
    """Adapters of which the plan picks one."""

    experts: list[Expert]
    counts: list[Counts]

    def plan(self, ids: np.ndarray) -> Expert:
        return self.experts[choose(self.counts, ids)]._replace(is_planned=True)


BASE = Expert()


class Adapters:
    def __init__(self, folder: Snapshot, named: Mapping[str, str | os.PathLike[str]]) -> None:
        self.default: Expert | RoutedAdapters = BASE
        self._by_name: dict[str, Expert | RoutedAdapters] = {}
        self.names: list[str] = []
        self.all: list[Adapter] = []
        if not folder.adapter and not named:
            return
        self._loader = AdapterLoader(folder)
        if folder.adapter:
            self.default = self._open(folder.adapter, None)
        for name, path in named.items():
            self._open(Path(path).expanduser(), name)

    def find(self, name: str | None) -> Expert | RoutedAdapters:
        """As in a table's column of experts, letter case does not count."""
        if name is None:
            return self.default
        if (found := self._by_name.get(name.casefold())) is None:
            known = f"There are {some_names(self.names, 20)}." if self.names else "This model has none."
            raise ExpertError(f"There is no expert or adapter called {name[:80]!r}. {known}")
        return found

    def _open(self, path: Path, name: str | None) -> Expert | RoutedAdapters:
        """The source's own has no `name`."""
        if (path / CONFIG).is_file():
            return self._add(name, self._expert(path, name, is_named=name is not None))
        if not (members := expert_folders(path)):
            raise UsageError(f"{path} is no adapter's folder: it has no {CONFIG}, and no experts.")
        if (path / UNFINISHED).exists():
            log.warning(f"The run in {path} has not finished, so some of its experts are missing or half trained.")
        experts = [self._expert(at, f"{name}/{own}" if name else own, name is not None) for own, at in members.items()]
        routed = self._add(name, RoutedAdapters(experts, [*map(Counts.read, members.values())]))
        for expert in experts:
            self._add(expert.name, expert)
        return routed

    def _expert(self, path: Path, name: str | None, is_named: bool) -> Expert:
        self.all.append(adapter := self._loader.open(path, is_named))
        return Expert(name or path.resolve().name, adapter)

    def _add(self, name: str | None, found: Expert | RoutedAdapters) -> Expert | RoutedAdapters:
        if name is not None:
            if self._by_name.setdefault(name.casefold(), found) is not found:
                raise UsageError(f"Two adapters are called {name}. Give each its own name.")
            self.names.append(name)
        return found


def with_lent_template(folder: Snapshot, named: Mapping[str, str | os.PathLike[str]]) -> Snapshot:
    """A base with no chat template gets the one that its adapters were trained with."""
    if named and not template_texts(folder):
        for lender in filter(None, (first_adapter(Path(path).expanduser()) for path in named.values())):
            if template_texts(lent := folder.with_files_of(lender, TEMPLATE_FILES["default"])):
                return lent
    return folder


class AdapterCache(Generic[Loaded]):
    """A backend's copies of the adapters that ran last. The others stay on disk."""

    def __init__(self, load: Callable[[Adapter], Loaded], slots: int) -> None:
        self._load, self._slots = load, slots
        self.loaded: dict[Adapter, Loaded] = {}  # the next to go is first

    def hold(self, adapters: Collection[Adapter]) -> None:
        """Have all these loaded. The scheduler runs no more than there are slots."""
        for adapter in sorted(adapters, key=lambda each: each not in self.loaded):
            if adapter in self.loaded:
                self.loaded[adapter] = self.loaded.pop(adapter)
                continue
            if len(self.loaded) >= self._slots:
                del self.loaded[next(iter(self.loaded))]
            self.loaded[adapter] = self._load(adapter)
