"""The model's strongest direct dependences, for a picture."""

import torch

from torchstein._support.graphs import all_pairs
from torchstein.data.states import is_ordered
from torchstein.goodness.extent.evidence import Evidence
from torchstein.model import Model
from torchstein.results.types import Network

MOST_EDGES, EDGES_PER_SITE = 400, 3
#: A model with no graph of its own has all its pairs measured, up to so many sites.
MOST_SITES = 64


def network(model: Model, evidence: Evidence) -> Network | None:
    """A pair's sign is that of the log odds ratio of its end states, in a typical row."""
    graph, most = model.interactions(), min(MOST_EDGES, EDGES_PER_SITE * model.n_sites)
    if graph is None and model.n_sites > MOST_SITES:
        return None
    edges = graph[0] if graph else all_pairs(model.n_sites, model.device)
    if graph:
        best = graph[1].topk(min(most, len(edges)))
        edges, strengths = edges[best.indices], best.values
    signs = torch.zeros(len(edges), device=edges.device)
    if len(edges) and (graph is None or model.n_states == 2 or all(map(is_ordered, model.states))):
        rows = evidence.data.codes.median(0).values.long().repeat(4, len(edges), 1)
        tops = edges.new_tensor(model.cardinalities)[edges] - 1
        corners = edges.new_tensor([[0, 0], [1, 1], [0, 1], [1, 0]])[:, None]
        rows.scatter_(2, edges.expand(4, -1, -1), corners * tops)
        logs = model.log_density(rows.flatten(0, 1)).view(4, -1)
        signs = (logs[:2].sum(0) - logs[2:].sum(0)).nan_to_num(0, 0, 0)
    if graph is None:
        best = signs.abs().topk(min(most, len(edges)))
        edges, strengths, signs = edges[best.indices], best.values, signs[best.indices]
    return Network(*(values.detach().cpu().numpy() for values in (edges, strengths, signs.sign())))
