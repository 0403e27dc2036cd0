"""Tables with a column for each state, for sites that have different numbers of states."""

from typing import Any

import torch
from torch import Tensor

from torchstein._support.checks import float_tensor
from torchstein.data.states import States, per_site


def padded_fields(
    fields: Any, states: Any, like: Tensor | None = None
) -> tuple[Tensor, tuple[States, ...], Tensor]:
    """Finite (d, q) fields, each site's states, and a (d, q) mask of the states that it lacks.

    Without ``states``, a site has as many as come before the -inf that pads its fields.

    >>> padded_fields([[0, 1, 2], [3, 4, -torch.inf]], None)[1]
    ((0, 1, 2), (0, 1))
    """
    table = float_tensor(fields, "fields", like=like, allow_zeros=True)
    if table.ndim != 2 or not table.numel():
        raise ValueError(f"fields must have shape (sites, states), not {tuple(table.shape)}")
    if states is None:
        states = [range(max(size, 1)) for size in table.isfinite().sum(1).tolist()]
    states = per_site(states, len(table))
    sizes = torch.tensor(list(map(len, states)), device=table.device)
    if sizes.max() != table.shape[1]:
        raise ValueError(
            f"fields has {table.shape[1]} columns, but the most states at any site is "
            f"{int(sizes.max())}"
        )
    padding = torch.arange(table.shape[1], device=table.device) >= sizes[:, None]
    if len(bad := (table.isinf() & ~padding).nonzero()):
        raise ValueError(
            f"fields may be -inf only after a site's last state, but entry {bad[0].tolist()} is; "
            "FactorGraph takes hard zeros"
        )
    return table.masked_fill(padding, 0), states, padding
