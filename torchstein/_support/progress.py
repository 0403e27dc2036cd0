"""Progress bars, shown only on a terminal and only for work that turns out to be long."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Iterate over ``items``, with a bar once two seconds have passed."""
    from tqdm import tqdm

    return tqdm(items, desc=description, total=total, delay=2, leave=False, disable=None)
