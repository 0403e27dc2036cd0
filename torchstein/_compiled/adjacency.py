"""Each site's neighbours, from a list of edges."""

import numpy as np

from torchstein._compiled.compiler import compiled


@compiled
def adjacency(
    edges: np.ndarray, used: np.ndarray, n_sites: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The starts, sources and arcs of the ``used`` edges, as in ``pairwise.Neighbours``."""
    degrees = np.zeros(n_sites, np.int64)
    for edge in range(len(edges)):
        degrees[edges[edge, 0]] += used[edge]
        degrees[edges[edge, 1]] += used[edge]
    starts = np.zeros(n_sites + 1, np.int64)
    for site in range(n_sites):
        starts[site + 1] = starts[site] + degrees[site]
    sources, arcs = np.empty(starts[-1], np.uint32), np.empty(starts[-1], np.int64)
    free = starts.copy()
    for edge in range(len(edges)):
        for end in range(2 * used[edge]):
            target = edges[edge, 1 - end]
            sources[free[target]] = edges[edge, end]
            arcs[free[target]] = end * len(edges) + edge
            free[target] += 1
    return starts, sources, arcs
