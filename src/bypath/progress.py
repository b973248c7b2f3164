"""Progress bars. One shows only at a terminal, and only once its work has taken a while."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")
DELAY_SECONDS = 2


def with_progress(items: Iterable[Item], work: str, unit: str) -> Iterable[Item]:
    from tqdm import tqdm

    return tqdm(items, work, leave=False, disable=None, mininterval=1, delay=DELAY_SECONDS, unit=f" {unit}")
