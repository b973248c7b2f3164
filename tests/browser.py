"""Headless Chromium, for the tests of pages."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

SCREENS = [(1280, "light"), (1280, "dark"), (360, "light"), (360, "dark")]  # width and colour scheme


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path and not os.environ.get("BYPATH_NEEDS_CHROMIUM"):
        pytest.skip("Chromium is not on the PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def screenshot(page, name, **options):
    """For a person to look at: set BYPATH_SCREENSHOTS to a folder."""
    if folder := os.environ.get("BYPATH_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", **options)
