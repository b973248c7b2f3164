"""Each way in which the hub can fail has its own message, and a card claims only what was read."""

import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub import errors
from support import saved_model

import bypath
from bypath.checkpoint.source import open_source
from bypath.errors import UsageError


def answered(kind, status):
    return kind("failed", response=SimpleNamespace(status_code=status, headers={}, request=None))


def not_cached(cause):
    error = errors.LocalEntryNotFoundError("not in the cache")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (answered(errors.GatedRepoError, 403), "gated. Accept its terms"),
        (answered(errors.RepositoryNotFoundError, 401), "no such model. Check the spelling"),
        (answered(errors.RevisionNotFoundError, 404), "no revision main"),
        (not_cached(answered(errors.HfHubHTTPError, 503)), "status 503. Try again"),
        (not_cached(errors.OfflineModeIsEnabled()), "HF_HUB_OFFLINE"),
        (not_cached(errors.HTTPError("Name not known")), r"cannot be reached \(Name not known\)"),
        (errors.HTTPError("Proxy refused"), r"cannot be reached \(Proxy refused\)"),
        (OSError("No space left on device"), "download failed: No space"),
    ],
)
def test_the_reason_is_named(monkeypatch, error, reason):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(UsageError, match=f"no folder owner/name, and .*{reason}"):
        open_source("owner/name")


def test_offline_a_copy_without_its_card_loads_and_claims_no_licence(monkeypatch, tmp_path):
    copy = shutil.copytree(saved_model("dense"), tmp_path / "copy", ignore=shutil.ignore_patterns("README.md"))
    incomplete = errors.IncompleteSnapshotError("1 file is missing", snapshot_path=str(copy))
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=incomplete))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()  # which must not hide the hub id
    bypath.load("owner/name").save_pretrained("out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "made from owner/name, whose card could not be read" in card
