"""Views of a symmetric matrix of pair scores, which may be dense, sparse or empty."""

from typing import Any

import numpy as np


def scored_pairs(scores: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and values of the entries above the diagonal that are not zero."""
    from scipy import sparse

    upper = sparse.triu(sparse.coo_array(np.atleast_2d(scores) if scores.ndim < 2 else scores), 1)
    kept = upper.data != 0
    return upper.row[kept], upper.col[kept], upper.data[kept]


def unsigned(site_scores: np.ndarray, pair_scores: Any) -> bool:
    """Whether no score is negative, as when they are pooled over states or samples."""
    return not ((site_scores < 0).any() or (scored_pairs(pair_scores)[2] < 0).any())


def strongest_pairs(scores: Any, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ``scored_pairs`` that are largest in size, strongest first."""
    rows, columns, values = scored_pairs(scores)
    order = np.argsort(-np.abs(values), kind="stable")[:most]
    return rows[order], columns[order], values[order]


def pooled(scores: Any, n_sites: int, n_cells: int) -> np.ndarray:
    """An (n_cells, n_cells) map that keeps the most extreme score in each cell; NaN for none.

    Averaging, as an image viewer would, hides one wrong pair among thousands.

    >>> pooled(np.array([[0, 1, 2, -5], [1, 0, 0, 3], [2, 0, 0, 0], [-5, 3, 0, 0]]), 4, 2)
    array([[ 1., -5.],
           [-5., nan]])
    """
    rows, columns, values = scored_pairs(scores)
    cells = tuple(sites.astype(np.int64) * n_cells // n_sites for sites in (rows, columns))
    highest, lowest = np.zeros((2, n_cells, n_cells))
    np.maximum.at(highest, cells, values)
    np.minimum.at(lowest, cells, values)
    upper = np.where(highest > -lowest, highest, lowest)
    both = upper + np.triu(upper, 1).T
    return np.where(both == 0, np.nan, both)
