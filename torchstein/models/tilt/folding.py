"""A sum of small tables as a model of the simplest family that holds it, which samples fastest."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchstein.data.fingerprints import parameter_fingerprint
from torchstein.model import Model
from torchstein.models.factor_graph.model import FactorGraph
from torchstein.models.pairwise.ising import Ising
from torchstein.models.pairwise.potts import Potts

# Each model's last equivalent and what it was built from, where no copy or file takes it.
_EQUIVALENTS: WeakKeyDictionary[Model, tuple[Any, Model | None]] = WeakKeyDictionary()


def equivalent(model: Model) -> Model | None:
    """A model of a built-in family with the same law, if it is a sum of small tables."""
    if type(model).log_factors is Model.log_factors:
        return None
    now = (parameter_fingerprint(model), model.device, model.dtype)
    then, found = _EQUIVALENTS.get(model, (None, None))
    if then != now:
        with torch.inference_mode(False), torch.no_grad():
            factors = model.log_factors()
            found = None if factors is None else _folded(model, factors)
        _EQUIVALENTS[model] = now, found
    return found


def _folded(like: Model, factors: list[tuple[Tensor, Tensor]]) -> Model:
    """A model on the sites of ``like``, with the law of these ``log_factors``."""
    sizes, device = like.cardinalities, like.device
    pairwise = all(scopes.shape[1] <= 2 for scopes, _ in factors)
    if not pairwise or any(_has_hard_zeros(like, *batch) for batch in factors):
        tables = [
            (scope, table[tuple(slice(sizes[site]) for site in scope)].to(like.dtype))
            for scopes, batch in factors
            for scope, table in zip(scopes.tolist(), batch, strict=True)
        ]
        return FactorGraph(sizes, tables, names=like.names, states=like.states).to(device)
    fields, edges, blocks = _added_up(like, factors)
    labels = {"edges": edges, "names": like.names, "states": like.states}
    if set(sizes) != {2}:
        return Potts(blocks.to(like.dtype), fields.to(like.dtype), **labels)  # type: ignore[arg-type]
    spins = fields.new_tensor([-0.5, 0.5])
    pulls = torch.cat([blocks.mean(2) @ spins, blocks.mean(1) @ spins])
    fields = (fields @ spins).index_add_(0, edges.T.flatten(), pulls)
    return Ising((blocks @ spins @ spins).to(like.dtype), fields.to(like.dtype), **labels)  # type: ignore[arg-type]


def _has_hard_zeros(like: Model, scopes: Tensor, tables: Tensor) -> bool:
    """Whether an entry is -inf, other than in the padding beyond a site's own states."""
    factor, *states = tables.isinf().nonzero().T
    sizes = scopes.new_tensor(like.cardinalities)
    return bool((torch.stack(states, 1) < sizes[scopes[factor]]).all(1).any())


def _added_up(like: Model, factors: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    """(d, q) fields, (edges, 2) distinct pairs i < j, and their (edges, q, q) tables."""
    d, q = like.n_sites, like.n_states
    fields = torch.zeros(d, q, dtype=torch.float64, device=like.device)
    keys, blocks = [fields.new_zeros(0, dtype=torch.long)], [fields.new_zeros(0, q, q)]
    for scopes, tables in factors:
        room = [side for size in reversed(tables.shape[1:]) for side in (0, q - size)]
        whole = torch.nn.functional.pad(tables.double().nan_to_num(neginf=0), room)
        if scopes.shape[1] == 1:
            fields.index_add_(0, scopes[:, 0], whole)
        else:
            keys.append(scopes.amin(1) * d + scopes.amax(1))
            blocks.append(whole.where((scopes[:, 0] < scopes[:, 1])[:, None, None], whole.mT))
    pairs, slots = torch.cat(keys).unique(return_inverse=True)
    totals = fields.new_zeros(len(pairs), q, q).index_add_(0, slots, torch.cat(blocks))
    return fields, torch.stack([pairs // d, pairs % d], 1), totals
