"""A fitted model's parameters as a table."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from pandas import DataFrame


class Estimates(NamedTuple):
    """Some parameters of one kind, on the scale on which users read them.

    Attributes:
        kind: What they are called, such as "coupling".
        values: In any shape. Entries that are not finite, such as padding, are left out.
        labels: What each entry belongs to, in row-major order. It is read only for a table.
        free: How many of them can change the law on their own, if not all.
    """

    kind: str
    values: Tensor
    labels: Iterable[Any]
    free: int | None = None

    @property
    def n_free(self) -> int:
        """What they add to the dimension of the family."""
        n_finite = int(self.values.isfinite().sum())
        return n_finite if self.free is None else min(self.free, n_finite)


def by_state(
    names: Sequence[str], states: Sequence[Sequence[Any]], places: range, sign: str = "="
) -> Iterable[str]:
    """Labels for (sites, places) values, each of which belongs to one state of a site.

    >>> list(by_state(["a", "b"], ["xyz", "xy"], range(1, 3)))
    ['a=y', 'a=z', 'b=y', '']
    """
    return (
        f"{name}{sign}{own[place]}" if place < len(own) else ""
        for name, own in zip(names, states, strict=True)
        for place in places
    )


def values_of(estimates: Iterable[Estimates]) -> Tensor:
    """All the values in one row."""
    return torch.cat([block.values.detach().flatten() for block in estimates])


def table(estimates: Sequence[Estimates], errors: Any, freedom: float | None) -> "DataFrame":
    """The finite estimates with their errors, and 95% intervals by Student's or the normal law."""
    import pandas as pd
    from scipy.special import stdtrit

    names = [
        f"{block.kind}({label})" if block.kind and label != "" else block.kind or label
        for block in estimates
        for label in block.labels
    ]
    values = values_of(estimates).double().cpu().numpy()
    finite = np.isfinite(values)
    values, errors = values[finite], np.array(errors, dtype=float)
    margins = stdtrit(freedom or 1e9, 0.975) * errors
    columns = {"estimate": values, "error": errors, "low": values - margins}
    index = pd.Index(np.array(names, dtype=object)[finite], name="parameter")
    return pd.DataFrame(columns | {"high": values + margins}, index)
