"""The terms of a network model. Each is a set of weights on the same four kinds of count."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from torchstein._compiled.networks import Weights
from torchstein.data.states import show

DEFAULT_DECAY = 0.5
_MOST_FACTORED = 150
TERMS = (
    "edges, triangles, isolates, kstar(k), gwesp(decay), gwdegree(decay), "
    "nodecov(attribute), absdiff(attribute), nodematch(attribute)"
)


class Terms:
    """Named statistics g(y) of graphs on ``n_nodes`` nodes.

    >>> Terms(["edges", "kstar(2)"], 4, {}).each[1].degree
    array([0., 0., 1., 3.])
    """

    def __init__(self, names: Iterable[str], n_nodes: int, attributes: Mapping[str, Any]) -> None:
        self.names, self.n_nodes = tuple(names), n_nodes
        if not self.names:
            raise ValueError(f"an ERGM needs at least one term; choose from {TERMS}")
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"terms lists a term twice: {show(self.names)}")
        #: The attributes that the terms use.
        self.attributes: dict[str, list[Any]] = {}
        self.ends = np.stack(np.triu_indices(n_nodes, 1), 1).astype(np.int32)
        parsed = [self._parse(name, attributes) for name in self.names]
        self.stacked = Weights(*map(np.stack, zip(*parsed, strict=True)))
        self.each = [Weights(*tables) for tables in zip(*self.stacked, strict=True)]
        #: For each term, whether it leaves the dyads independent.
        self.dyadic = np.array([not any(table.any() for table in term[1:]) for term in self.each])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Terms":
        # Terms never change, so that copies of a model can share them.
        return self

    def combined(self, coefficients: np.ndarray) -> Weights:
        """The weights of θ · g."""
        return Weights(*(coefficients @ tables for tables in self.stacked))

    def factors(self, weights: Weights) -> list[tuple[np.ndarray, np.ndarray]] | None:
        """A statistic as tables on dyads, 2-stars and triangles; None if it needs larger ones."""
        dyads = np.arange(len(self.ends))
        steps = np.append(weights.degree, [0, 0])
        slope, bend = steps[1] - steps[0], steps[2] - 2 * steps[1] + steps[0]
        groups = [(dyads[:, None], weights.dyad + 2 * slope)]
        if not self.dyadic.all():
            quadratic = np.allclose(np.diff(weights.degree, 3), 0, rtol=0, atol=1e-10)
            if not quadratic or weights.partners.any() or self.n_nodes > _MOST_FACTORED:
                return None
            index = np.zeros((self.n_nodes, self.n_nodes), np.int64)
            index[tuple(self.ends.T)] = dyads
            triples = np.array(list(combinations(range(self.n_nodes), 3)), int).reshape(-1, 3)
            sides = index[triples[:, [0, 0, 1]], triples[:, [1, 2, 2]]]
            stars = sides[:, [0, 1, 0, 2, 1, 2]].reshape(-1, 2)
            groups += [(stars, bend), (sides, weights.triangle)]
        factors = []
        for scopes, weight in groups:
            tables = np.zeros((len(scopes), 2 ** scopes.shape[1]))
            tables[:, -1] = weight
            factors.append((scopes, tables.reshape(-1, *[2] * scopes.shape[1])))
        return factors

    def _parse(self, name: str, attributes: Mapping[str, Any]) -> Weights:
        # statnet prints kstar2, and papers write 2-stars.
        spelled = re.sub(r"^kstar(\d+)$|^(\d+)-?stars?$", r"kstar(\1\2)", str(name).strip())
        parts = re.fullmatch(r"(\w+)(?:\((.+)\))?", spelled)
        counts = np.arange(self.n_nodes)
        weights = Weights(*map(np.zeros, (len(self.ends), self.n_nodes, self.n_nodes, 1)))
        match parts.groups() if parts else None:
            case "edges", None:
                weights.dyad[:] = 1
            case "triangles" | "triangle", None:
                weights.triangle[:] = 1
            case "isolates", None:
                weights.degree[0] = 1
            case "kstar", str(size):
                if not size.isdecimal() or not 2 <= int(size) < min(self.n_nodes, 20):
                    raise ValueError(
                        f"the term {name!r} needs a whole k of at least 2, "
                        "below 20 and below the number of nodes"
                    )
                weights.degree[:] = [float(math.comb(count, int(size))) for count in counts]
            case "gwesp", decay:
                weights.partners[:] = _geometric(counts, decay, name)
            case "gwdegree", decay:
                weights.degree[:] = _geometric(counts, decay, name)
            case "nodecov", str(attribute):
                weights.dyad[:] = self._numbers(attribute, attributes)[self.ends].sum(1)
            case "absdiff", str(attribute):
                weights.dyad[:] = np.ptp(self._numbers(attribute, attributes)[self.ends], axis=1)
            case "nodematch", str(attribute):
                labels = np.array(self._values(attribute, attributes), dtype=object)
                weights.dyad[:] = labels[self.ends[:, 0]] == labels[self.ends[:, 1]]
            case _:
                raise ValueError(f"there is no term {name!r}; choose from {TERMS}")
        return weights

    def _values(self, attribute: str, attributes: Mapping[str, Any]) -> list[Any]:
        if attribute not in attributes:
            raise ValueError(
                f"the nodes have no attribute {attribute!r}; "
                f"give attributes={{{attribute!r}: a value for each node}}"
            )
        values = self.attributes[attribute] = list(attributes[attribute])
        if len(values) != self.n_nodes:
            raise ValueError(
                f"attribute {attribute!r} has {len(values)} values for {self.n_nodes} nodes"
            )
        if None in values:
            raise ValueError(f"attribute {attribute!r} has no value for node {values.index(None)}")
        return values

    def _numbers(self, attribute: str, attributes: Mapping[str, Any]) -> np.ndarray:
        values = self._values(attribute, attributes)
        for node, value in enumerate(values):
            if isinstance(value, str) or not math.isfinite(value):
                raise ValueError(
                    f"attribute {attribute!r} must hold numbers, but node {node} has {value!r}; "
                    "nodematch takes labels"
                )
        return np.array(values, dtype=np.float64)


def _geometric(counts: np.ndarray, decay: str | None, name: str) -> np.ndarray:
    """w(k) = exp(decay) (1 − (1 − exp(−decay))^k), as the sum of its geometric steps."""
    if decay is not None and not re.fullmatch(r"\d+\.?\d*|\.\d+", decay):
        raise ValueError(f"the term {name!r} needs a decay of 0 or more, such as gwesp(0.5)")
    steps = (1 - math.exp(-float(decay or DEFAULT_DECAY))) ** counts
    return steps.cumsum() - steps
