"""Exact draws from a narrow factor graph, by summing its sites out one at a time."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from torchstein._support.randomness import categorical

Factor = tuple[tuple[int, ...], Tensor]


class Plan(NamedTuple):
    """The sites in the order of their elimination, and the table entries that it takes."""

    order: list[int]
    cells: int


def plan_elimination(
    cardinalities: Sequence[int], scopes: Iterable[Sequence[int]], most_cells: int
) -> Plan | None:
    """Always take the site with the smallest table. None if that takes over ``most_cells``.

    >>> plan_elimination([2, 2, 2], [(0, 1), (0, 2)], 100)
    Plan(order=[1, 0, 2], cells=10)
    """
    cliques = [{site} for site in range(len(cardinalities))]
    for scope in scopes:
        for site in scope:
            cliques[site].update(scope)

    def cells(site: int) -> int:
        if len(cliques[site]) > most_cells.bit_length():
            return most_cells + 1
        return math.prod(max(2, cardinalities[other]) for other in cliques[site])

    queue = sorted((cells(site), site) for site in range(len(cliques)))
    order, total = [], 0
    while queue:
        size, site = heapq.heappop(queue)
        if not cliques[site] or size != cells(site):
            continue
        order.append(site)
        if (total := total + size) > most_cells:
            return None
        neighbours, cliques[site] = cliques[site] - {site}, set()
        for other in neighbours:
            cliques[other] |= neighbours
            cliques[other].remove(site)
            heapq.heappush(queue, (cells(other), other))
    return Plan(order, total)


@torch.no_grad()
def draw_exactly(
    cardinalities: Sequence[int],
    factors: Iterable[Factor],
    plan: Plan,
    n_rows: int,
    generator: Generator,
) -> Tensor:
    """(n_rows, d) independent int64 codes from the product of the factors."""
    device, rank = generator.device, {site: k for k, site in enumerate(plan.order)}
    buckets: dict[int, list[Factor]] = {site: [] for site in plan.order}
    for scope, table in factors:
        axes = sorted(range(len(scope)), key=lambda axis: rank[scope[axis]])
        buckets[scope[axes[0]]].append((tuple(scope[axis] for axis in axes), table.permute(axes)))

    conditionals = []
    for site in plan.order:
        joint = torch.zeros(cardinalities[site], dtype=torch.float64, device=device)
        bucket = sorted(buckets.pop(site), key=lambda factor: factor[1].numel())
        clique = sorted({site}.union(*(scope for scope, _ in bucket)), key=rank.__getitem__)
        joint = joint.view(-1, *[1] * (len(clique) - 1))
        for scope, table in bucket:
            joint = joint + table.reshape([cardinalities[s] if s in scope else 1 for s in clique])
        message = joint.logsumexp(0)
        if len(clique) > 1:
            buckets[clique[1]].append((tuple(clique[1:]), message))
        elif message.isneginf():
            raise ValueError("the model's hard zeros rule out every row")
        conditionals.append((site, clique[1:], (joint - message).float().movedim(0, -1)))

    columns = torch.empty(len(cardinalities), n_rows, dtype=torch.long, device=device)
    for site, given, table in reversed(conditionals):
        logits = table[tuple(columns[other] for other in given)]
        columns[site] = categorical(logits.expand(n_rows, cardinalities[site]), generator)
    return columns.T.contiguous()
