"""Names of models on the hub, and their downloads. huggingface_hub is slow to import, so that is done late."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from bypath.errors import UsageError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
HUB_NAME = re.compile(
    rf"(?:(?:https?://)?(?:hf|huggingface)\.co/)?(?P<repo>{HUB_ID.pattern})"
    r"(?::(?P<tag>[\w.-]+)|/(?:(?:blob|resolve)/(?P<revision>[^/]+)/)?(?P<file>[^?]+\.gguf)(?:\?download=true)?)?",
    re.ASCII | re.IGNORECASE,
)


class HubName(NamedTuple):
    repo: str
    tag: str | None  # such as Q4_K_M
    revision: str | None
    file: str | None

    @classmethod
    def parse(cls, source: object, revision: str | None = None) -> "HubName | None":
        if not isinstance(source, str) or not (found := HUB_NAME.fullmatch(source)):
            return None
        parts = {key: value and unquote(value) for key, value in found.groupdict().items()}
        return cls(parts["repo"], parts["tag"], revision or parts["revision"], parts["file"])


def download(hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns, tqdm_class=late_bar()))


def list_files(name: HubName) -> dict[str, int]:
    """With their sizes."""
    from huggingface_hub import HfApi, RepoFile

    entries = HfApi().list_repo_tree(name.repo, revision=name.revision, recursive=True)
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def late_bar() -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Shows nothing if the files are already here, or if there is no terminal."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1, "disable": None})

    return LateBar


@contextmanager
def hub_failures(source: object, revision: str | None) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the hub's HTTP client has errors of its own
        kind = "file" if str(source).endswith(".gguf") else "folder"
        raise UsageError(f"There is no {kind} {source}, and {_hub_reason(error, revision)}") from error


def _hub_reason(error: BaseException, revision: str | None) -> str:
    from huggingface_hub import errors

    # The hub reports most failures as a file missing from its cache, with the real one as the cause.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "that model on the hub is gated. Accept its terms on its page, then log in with: hf auth login"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no such model. Check the spelling, or log in if it is private: hf auth login"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"that model on the hub has no revision {revision or 'main'}."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, so it cannot be downloaded. Unset that, or check the name."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        remedy = "Check your token with: hf auth whoami" if status in (401, 403) else "Try again later."
        return f"the hub answered with HTTP status {status}. {remedy}"
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if isinstance(error, OSError | ValueError):
        return f"its download failed: {reason}."
    return f"the hub cannot be reached ({reason}). Check your connection."
