"""Exact draws and log Z of a narrow factor graph, by summing its sites out one at a time."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from torchstein._support.randomness import categorical

Factor = tuple[tuple[int, ...], Tensor]

#: The most table entries that an exact draw or log Z may take.
MOST_CELLS = 2**26
# Stands in for -inf, whose differences, and so whose gradients, would be NaN.
NEVER = -1e200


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


def _eliminate(
    cardinalities: Sequence[int],
    factors: Iterable[Factor],
    order: Sequence[int],
    device: torch.device,
) -> Iterator[tuple[tuple[int, ...], Tensor, Tensor]]:
    """For each site in turn: its clique, their joint table, and that with the site summed out.

    The site comes first in its clique. Every table has one more axis, last, for a batch of laws.
    """
    rank = {site: k for k, site in enumerate(order)}
    buckets: dict[int, list[Factor]] = {site: [] for site in order}
    for scope, table in factors:
        axes = sorted(range(len(scope)), key=lambda axis: rank[scope[axis]])
        table = table.double().clamp(min=NEVER).permute([*axes, len(axes)])
        buckets[scope[axes[0]]].append((tuple(scope[axis] for axis in axes), table))
    for site in order:
        bucket = sorted(buckets.pop(site), key=lambda factor: factor[1].numel())
        clique = tuple(sorted({site}.union(*(s for s, _ in bucket)), key=rank.__getitem__))
        joint = torch.zeros(cardinalities[site], dtype=torch.float64, device=device)
        joint = joint.view(-1, *[1] * len(clique))
        for scope, table in bucket:
            shape = [cardinalities[other] if other in scope else 1 for other in clique]
            joint = joint + table.reshape(*shape, -1)
        message = joint.logsumexp(0)
        if len(clique) > 1:
            buckets[clique[1]].append((clique[1:], message))
        yield clique, joint, message


def log_sums(
    cardinalities: Sequence[int],
    factors: Iterable[Factor],
    order: Sequence[int],
    device: torch.device,
) -> Tensor:
    """(batch,): log Z over the sites in ``order``, of tables whose last axis is 1 or the batch."""
    total = torch.zeros(1, dtype=torch.float64, device=device)
    for clique, _, message in _eliminate(cardinalities, factors, order, device):
        if len(clique) == 1:
            total = total + message
    return total.masked_fill(total < NEVER / 2, -torch.inf)


@torch.no_grad()
def as_chain(
    cardinalities: Sequence[int], factors: Iterable[Factor], plan: Plan, device: torch.device
) -> list[Factor]:
    """The same law as one table for each site, on earlier sites and then on the site itself."""
    chain = []
    single = ((scope, table[..., None]) for scope, table in factors)
    for clique, joint, message in _eliminate(cardinalities, single, plan.order, device):
        if len(clique) == 1 and message < NEVER / 2:
            raise ValueError("the model's hard zeros rule out every row")
        chain.append(((*clique[1:], clique[0]), (joint - message)[..., 0].float().movedim(0, -1)))
    return chain[::-1]


@torch.no_grad()
def draw_along(chain: Sequence[Factor], n_rows: int, generator: Generator) -> Tensor:
    """(n_rows, d) independent int64 codes, each site drawn given those before it."""
    columns = torch.empty(len(chain), n_rows, dtype=torch.long, device=generator.device)
    for (*given, site), table in chain:
        logits = table[tuple(columns[other] for other in given)]
        columns[site] = categorical(logits.expand(n_rows, table.shape[-1]), generator)
    return columns.T.contiguous()
