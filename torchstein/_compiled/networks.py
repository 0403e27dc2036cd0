"""Compiled loops on graphs, each held as one set of bits for every node's neighbours.

Rows of ``codes`` are int8 dyads, in the order of ``ends``.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from torchstein._compiled.compiler import compiled
from torchstein._compiled.vectors import count_bits

Array = np.ndarray
_ONE = np.uint64(1)


class Weights(NamedTuple):
    """A statistic of a graph, as the sum of these weights.

    Attributes:
        dyad: (dyads,) the weight of each edge, by its place.
        degree: (nodes,) the weight of each node, by its degree.
        partners: (nodes,) the weight of each edge, by its number of shared partners.
        triangle: (1,) the weight of each triangle.
    """

    dyad: np.ndarray
    degree: np.ndarray
    partners: np.ndarray
    triangle: np.ndarray


@compiled(inline=True)
def _toggle(bits: Array, degrees: Array, first: int, second: int, step: int) -> None:
    bits[first, second >> 6] ^= _ONE << np.uint64(second & 63)
    bits[second, first >> 6] ^= _ONE << np.uint64(first & 63)
    degrees[first] += step
    degrees[second] += step


@compiled(inline=True)
def _shared(bits: Array, first: int, second: int) -> int:
    count = 0
    for word in range(bits.shape[1]):
        count += int64(count_bits(bits[first, word] & bits[second, word]))
    return count


@compiled
def _blank(n_nodes: int) -> tuple[Array, Array, Array]:
    bits = np.empty((n_nodes, (n_nodes + 63) // 64), np.uint64)
    return bits, np.empty(n_nodes, np.int64), np.empty(n_nodes * (n_nodes - 1) // 2, np.int32)


@compiled
def _load(row: Array, ends: Array, bits: Array, degrees: Array, edges: Array) -> int:
    """Fill the bits, the degrees and the list of edges, and count the edges."""
    bits[:], degrees[:], n_edges = 0, 0, 0
    for dyad in range(len(row)):
        if row[dyad]:
            _toggle(bits, degrees, ends[dyad, 0], ends[dyad, 1], 1)
            edges[n_edges] = dyad
            n_edges += 1
    return n_edges


@compiled(inline=True)
def _change(
    bits: Array, degrees: Array, first: int, second: int, tied: int, weights: Weights, curved: bool
) -> float:
    """The statistic with the edge less that without it, apart from the dyad's own weight."""
    _, by_degree, by_partners, triangle = weights
    shared = _shared(bits, first, second)
    gain = triangle[0] * shared + by_partners[shared]
    gain += by_degree[degrees[first] - tied + 1] - by_degree[degrees[first] - tied]
    gain += by_degree[degrees[second] - tied + 1] - by_degree[degrees[second] - tied]
    # The edge also adds a shared partner to both other sides of each triangle that it closes.
    for word in range(bits.shape[1] if curved and shared else 0):
        common = bits[first, word] & bits[second, word]
        while common:
            third = 64 * word + int64(count_bits(~common & (common - _ONE)))
            common &= common - _ONE
            left, right = _shared(bits, first, third) - tied, _shared(bits, second, third) - tied
            gain += by_partners[left + 1] - by_partners[left]
            gain += by_partners[right + 1] - by_partners[right]
    return gain


@compiled
def changes(codes: Array, ends: Array, sites: Array, weights: Weights) -> Array:
    """(rows, sites): the change statistics."""
    result = np.empty((len(codes), len(sites)))
    bits, degrees, edges = _blank(len(weights.degree))
    curved = bool(weights.partners.any())
    for row in range(len(codes)):
        _load(codes[row], ends, bits, degrees, edges)
        for column, dyad in enumerate(sites):
            first, second, tied = ends[dyad, 0], ends[dyad, 1], codes[row, dyad]
            gain = _change(bits, degrees, first, second, tied, weights, curved)
            result[row, column] = weights.dyad[dyad] + gain
    return result


@compiled
def gibbs(
    codes: Array, ends: Array, sites: Array, weights: Weights, beta: Array, rng: np.random.Generator
) -> None:
    """Redraw the dyads in turn, in place, at each row's inverse temperature."""
    bits, degrees, edges = _blank(len(weights.degree))
    curved = bool(weights.partners.any())
    for row in range(len(codes)):
        _load(codes[row], ends, bits, degrees, edges)
        for dyad in sites:
            first, second, tied = ends[dyad, 0], ends[dyad, 1], codes[row, dyad]
            gain = weights.dyad[dyad] + _change(bits, degrees, first, second, tied, weights, curved)
            if (rng.random() * (1 + np.exp(-beta[row] * gain)) < 1) != tied:
                _toggle(bits, degrees, first, second, 1 - 2 * tied)
                codes[row, dyad] = 1 - tied


@compiled
def walk(
    codes: Array,
    ends: Array,
    weights: Weights,
    rate: float,
    durations: Array,
    held: Array,
    rng: np.random.Generator,
) -> Array:
    """(rows, steps, dyads): the graphs after each of the ``durations`` of tie-no-tie Metropolis.

    In continuous time, each edge is proposed for removal at rate 1 and each dyad for addition
    at ``rate``. That is reversible, and its work follows the edges rather than the dyads.
    ``held`` marks each row's dyads that never change, or else has no columns.
    """
    n_nodes, n_dyads = len(weights.degree), len(ends)
    result = np.empty((len(codes), len(durations), n_dyads), np.int8)
    bits, degrees, edges = _blank(n_nodes)
    curved, births, log_rate = bool(weights.partners.any()), rate * n_dyads, np.log(rate)
    for row in range(len(codes)):
        graph = codes[row].copy()
        n_edges = _load(graph, ends, bits, degrees, edges)
        for step, left in enumerate(durations):
            while (left := left - rng.standard_exponential() / (n_edges + births)) > 0:
                pick = rng.random() * (n_edges + births)
                tied = int(pick < n_edges)
                dyad = edges[int(pick)] if tied else min(int((pick - n_edges) / rate), n_dyads - 1)
                if graph[dyad] != tied or (held.shape[1] and held[row, dyad]):
                    continue
                first, second = ends[dyad, 0], ends[dyad, 1]
                gain = _change(bits, degrees, first, second, tied, weights, curved)
                sign = 1 - 2 * tied
                if sign * (weights.dyad[dyad] + gain - log_rate) > -rng.standard_exponential():
                    _toggle(bits, degrees, first, second, sign)
                    graph[dyad] = 1 - tied
                    if tied:
                        edges[int(pick)] = edges[n_edges - 1]
                    else:
                        edges[n_edges] = dyad
                    n_edges += sign
            for dyad in range(n_dyads):
                result[row, step, dyad] = graph[dyad]
    return result


@compiled
def _count_reach(bits: Array, ends: Array, edges: Array, within: Array) -> None:
    """Count the pairs within each distance, by growing all the nodes' neighbourhoods at once."""
    reach, grown = bits.copy(), bits.copy()
    for node in range(len(bits)):
        grown[node, node >> 6] |= _ONE << np.uint64(node & 63)
    pairs, previous, distance = len(edges), -1, 1
    while pairs > previous:
        within[min(distance, len(within) - 1) :] = pairs
        reach, grown = grown, reach
        for node in range(len(bits)):
            for word in range(bits.shape[1]):
                grown[node, word] = reach[node, word]
        for dyad in edges:
            first, second = ends[dyad, 0], ends[dyad, 1]
            for word in range(bits.shape[1]):
                grown[first, word] |= reach[second, word]
                grown[second, word] |= reach[first, word]
        total = 0
        for neighbours in grown.flat:
            total += int64(count_bits(neighbours))
        pairs, previous, distance = (total - len(bits)) // 2, pairs, distance + 1


@compiled
def census(
    codes: Array, ends: Array, by_dyad: Array, n_nodes: int, n_distances: int
) -> tuple[Array, Array, Array, Array]:
    """For each row, what its statistics are made of.

    These are the sums of ``by_dyad`` over its edges, its nodes by degree, its edges by shared
    partners, and its pairs within each distance, of which the last is unlimited.
    """
    sums = np.zeros((len(codes), len(by_dyad)))
    nodes, closed = np.zeros((len(codes), n_nodes)), np.zeros((len(codes), n_nodes))
    within = np.zeros((len(codes), n_distances))
    bits, degrees, edges = _blank(n_nodes)
    for row in range(len(codes)):
        present = edges[: _load(codes[row], ends, bits, degrees, edges)]
        for degree in degrees:
            nodes[row, degree] += 1
        for dyad in present:
            closed[row, _shared(bits, ends[dyad, 0], ends[dyad, 1])] += 1
            for term in range(len(by_dyad)):
                sums[row, term] += by_dyad[term, dyad]
        if n_distances:
            _count_reach(bits, ends, present, within[row])
    return sums, nodes, closed, within
