"""Graphs on sites, held as (edges, 2) tensors with the smaller site first."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


def all_pairs(n_sites: int, device: torch.device | str = "cpu") -> Tensor:
    """Every pair of sites, in row-major order."""
    return torch.triu_indices(n_sites, n_sites, 1, device=device).T.contiguous()


def colour_classes(edges: Tensor | None, n_sites: int) -> tuple[Tensor, ...]:
    """A greedy split of the sites into classes with no edge inside. None is the complete graph.

    >>> [sites.tolist() for sites in colour_classes(torch.tensor([[0, 1], [1, 2]]), 3)]
    [[0, 2], [1]]
    """
    if edges is None or len(edges) == n_sites * (n_sites - 1) // 2:
        return torch.arange(n_sites).split(1)
    order, sizes = _colouring(edges.long().cpu().numpy().tobytes(), n_sites)
    return torch.tensor(order).split(sizes)


@lru_cache(maxsize=8)
def _colouring(edges: bytes, n_sites: int) -> tuple[np.ndarray, list[int]]:
    earlier: list[list[int]] = [[] for _ in range(n_sites)]
    for first, second in np.frombuffer(edges, np.int64).reshape(-1, 2).tolist():
        earlier[second].append(first)
    colours: list[int] = []
    for neighbours in earlier:
        taken = {colours[site] for site in neighbours}
        colours.append(next(colour for colour in range(n_sites) if colour not in taken))
    return np.argsort(colours, kind="stable"), np.bincount(colours).tolist()
