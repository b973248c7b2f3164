"""A GGUF file on the hub: choosing it as llama.cpp does, reading its header, and a download that resumes."""

import io
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from bypath.checkpoint.gguf import part_names
from bypath.checkpoint.gguf.file import GgufFile, Part
from bypath.checkpoint.gguf.importer import GgufSnapshot
from bypath.checkpoint.hub import HubName, late_bar, list_files
from bypath.errors import UsageError, log, some_names
from bypath.files import file_checksum, locked
from bypath.machine import in_units

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
NOT_MODELS = re.compile(r"mmproj|imatrix|mtp-", re.IGNORECASE)


class RemoteGguf:
    def __init__(self, name: HubName, sizes: dict[str, int] | None = None) -> None:
        """`sizes` are the repository's files, if they have been listed."""
        self._name, cached = name, cached_files(name)
        if sizes is None and (name.file or (name.tag or "latest").lower() != "latest"):
            with suppress(UsageError):  # a file that is here needs no network
                choose(name, cached)
                sizes = dict.fromkeys(cached, 0)
        self._sizes = list_files(name) if sizes is None else sizes
        self.parts = choose(name, self._sizes)
        # A copy that is here stays in use, since a newer upload would cost gigabytes unasked.
        self._here = cached.get(self.parts[0])
        self.download_bytes = 0 if self._here else sum(self._sizes[part] for part in self.parts)

    def header(self) -> GgufSnapshot:
        """It is refused here if it cannot run, at the cost of some megabytes."""
        with ExitStack() as stack:
            parts = []
            for part in self.parts:
                url = hf_hub_url(self._name.repo, part, revision=self._name.revision)
                timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
                response = stack.enter_context(
                    http_stream_backoff("GET", url, headers=build_hf_headers(), timeout=timeout)
                )
                hf_raise_for_status(response)
                reader = io.BufferedReader(_Stream(response.iter_bytes()))
                parts.append(Part(f"{self._name.repo}/{part}", self._sizes[part], reader.read))
            return GgufSnapshot(GgufFile(parts))

    def fetch(self) -> Path:
        """The first part."""
        if self._here:
            return self._here
        log.info(f"Downloading {self.parts[0]}, {in_units(self.download_bytes)}. If it stops, it goes on from there.")
        return [self._download(part) for part in self.parts][0]  # noqa: RUF015

    def _download(self, part: str) -> Path:
        """The library starts again after an interruption. So this fills its blob, and leaves it to make the link."""
        url = hf_hub_url(self._name.repo, part, revision=self._name.revision)
        found, blobs = get_hf_file_metadata(url), _repo_folder(self._name) / "blobs"
        is_plain = (
            re.fullmatch("[0-9a-f]{64}", found.etag or "") and self._sizes[part] <= constants.MAX_HTTP_DOWNLOAD_SIZE
        )
        if is_plain and not (blob := blobs / str(found.etag)).exists():
            blobs.mkdir(parents=True, exist_ok=True)
            with (partial := blob.with_suffix(".partial")).open("ab") as file, locked(partial) as is_mine:
                if is_mine is False:
                    raise UsageError(f"Another process is downloading {part}. Wait for it to end.")
                size, done = self._sizes[part], file.seek(0, os.SEEK_END)
                if (free := shutil.disk_usage(blobs).free) < size - done:
                    raise UsageError(f"{part} needs {in_units(size - done)}, and {blobs} has {in_units(free)} free.")
                options: dict[str, Any] = {"resume_size": done, "expected_size": size, "displayed_filename": part}
                if done < size:
                    http_get(url, file, headers=build_hf_headers(), tqdm_class=late_bar(), **options)
                file.flush()
                if file_checksum(partial) != found.etag:
                    partial.unlink()
                    raise UsageError(f"{part} was damaged on its way here. Try again.")
                partial.rename(blob)
        return Path(hf_hub_download(self._name.repo, part, revision=self._name.revision, tqdm_class=late_bar()))


def choose(name: HubName, files: Collection[str]) -> list[str]:
    """The parts of the one model that `name` means."""
    models = sorted(each for each in files if each.lower().endswith(".gguf") and not NOT_MODELS.search(Path(each).name))
    models = [each for each in models if each == part_names(each)[0]]
    is_default = not name.file and (name.tag or "latest").lower() == "latest"  # which is Ollama's word
    patterns = [
        rf"(^|[-./]|_(?=[a-z]+\d)){re.escape(tag)}([.-]|$)"
        for tag in (DEFAULT_TAGS if is_default else [name.tag or ""])
    ]
    matching = [each for pattern in patterns for each in models if re.search(pattern, each, re.IGNORECASE)]
    found = [name.file] * (name.file in files) if name.file else matching or models * (is_default and len(models) == 1)
    if not found:
        wanted = name.file or f"GGUF file tagged {' or '.join(DEFAULT_TAGS) if is_default else name.tag}"
        choices = f" Name one of these, as in {name.repo}/{models[0]}: {some_names(models, 30)}." if models else ""
        raise UsageError(f"{name.repo} has no {wanted}.{choices}")
    if missing := [part for part in part_names(found[0]) if part not in files]:
        raise UsageError(f"{name.repo} lacks {missing[0]}, which is a part of this model.")
    return part_names(found[0])


def cached_files(name: HubName) -> dict[str, Path]:
    """The repository's GGUF files that are here with all their parts. With no revision, the latest fetched count."""
    found = {}
    for snapshot in sorted((_repo_folder(name) / "snapshots").glob("*"), key=lambda each: each.stat().st_mtime):
        for path in snapshot.rglob("*.gguf"):
            file = path.relative_to(snapshot).as_posix()
            is_wanted = not name.revision or try_to_load_from_cache(name.repo, file, revision=name.revision) == str(
                path
            )
            if is_wanted and all((snapshot / part).is_file() for part in part_names(file)):
                found[file] = path
    return found


def _repo_folder(name: HubName) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name.repo, repo_type="model"))


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = chunks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        chunk = self._left or next(self._chunks, b"")
        count = min(len(chunk), len(target))
        target[:count], self._left = chunk[:count], chunk[count:]
        return count
