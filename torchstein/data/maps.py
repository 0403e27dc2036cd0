"""Maps and images as rows, and covariates that belong to their sites."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from torchstein.data.covariates import Covariates, as_covariates
from torchstein.data.encoding import as_data
from torchstein.data.states import States
from torchstein.data.table import Data


def as_rows(table: Any, n_sites: int) -> Any:
    """An array that is one map of ``n_sites`` sites, or a stack of such maps, as rows.

    >>> as_rows(np.zeros((2, 3)), 6).shape, as_rows(np.zeros((5, 2, 3)), 6).shape
    ((1, 6), (5, 6))
    """
    if isinstance(table, Data):
        one_map = len(table) > 1 and math.prod(table.shape) == n_sites
        return np.asarray(table).reshape(1, -1) if one_map else table
    is_array = isinstance(table, Tensor | np.ndarray)
    if is_array and n_sites in (math.prod(table.shape), math.prod(table.shape[1:])):
        return table.reshape(-1, n_sites)
    return table


def shared_states(table: Any) -> States:
    """The values that any site shows. One map shows only one of them at each."""
    if isinstance(table, Data) and len(set(table.states)) == 1:
        return table.states[0]
    values = table if isinstance(table, Tensor | np.ndarray) else np.asarray(table)
    return as_data(values.reshape(-1, 1)).states[0]


def by_site(covariates: Any, n_sites: int) -> Covariates | None:
    """The covariates if there is a row of them for each site, also in the shape of the map.

    >>> by_site({"height": np.ones((2, 3))}, 6)
    Covariates(6 rows: 'height')
    """
    if covariates is None:
        return None
    if isinstance(covariates, dict):
        covariates = {name: _flat(values, n_sites) for name, values in covariates.items()}
    found = as_covariates(_flat(covariates, n_sites, columns=True))
    return found if len(found.values) == n_sites else None


def _flat(values: Any, n_sites: int, columns: bool = False) -> Any:
    if isinstance(values, Tensor | np.ndarray) and n_sites == math.prod(values.shape):
        return values.reshape(-1)
    if (
        columns
        and isinstance(values, Tensor | np.ndarray)
        and n_sites == math.prod(values.shape[:-1])
    ):
        return values.reshape(n_sites, -1)
    return values
