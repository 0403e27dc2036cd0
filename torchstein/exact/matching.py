"""Two models on the same sites: sites are matched by name, and states by value."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchstein.data.states import fold, positions, show
from torchstein.data.table import are_named
from torchstein.model import Model


class Matching(NamedTuple):
    """Where the reference's sites and states lie in the candidate.

    Attributes:
        sites: (d,) the candidate's index of each site of the reference.
        codes: (d, q) the candidate's code of each state of each site of the reference.
    """

    sites: Tensor
    codes: Tensor

    def inverse(self) -> "Matching":
        """Where the candidate's sites and states lie in the reference."""
        sites = self.sites.argsort()
        return Matching(sites, self.codes.argsort(1)[sites])

    def translate(self, codes: Tensor) -> Tensor:
        """The reference's (m, d) rows in the candidate's order and codes."""
        order = self.sites.argsort()
        return self.codes[order, codes[:, order].long()]

    def pull_back(self, values: Tensor) -> Tensor:
        """The candidate's (m, d, q) values in the reference's order of sites and states."""
        return values[:, self.sites[:, None], self.codes]


def match(reference: Model, candidate: Model) -> Matching:
    """The correspondence between two models, which must have the same sites and states."""
    for argument, model in (("reference", reference), ("candidate", candidate)):
        if not isinstance(model, Model):
            raise ValueError(f"{argument} must be a model, not {type(model).__name__}")
        model.check_joint("matching")
    if reference.device != candidate.device:
        raise ValueError(
            f"the reference is on {reference.device} and the candidate on {candidate.device}"
        )
    sites = _match_sites(reference.names, candidate.names)
    pairs = [(reference.states[i], candidate.states[j]) for i, j in enumerate(sites)]
    lookups = {}
    for ours, theirs in dict.fromkeys(pairs):
        found = positions(ours, theirs)
        if len(ours) != len(theirs) or set(found) != set(range(len(theirs))):
            raise ValueError(
                f"site {reference.names[pairs.index((ours, theirs))]!r} has the states "
                f"{show(ours)} in the reference, but {show(theirs)} in the candidate"
            )
        lookups[ours, theirs] = [*found, *range(len(ours), reference.n_states)]
    codes = torch.tensor([lookups[pair] for pair in pairs], device=reference.device)
    return Matching(torch.tensor(sites, device=reference.device), codes)


def _match_sites(ours: tuple[str, ...], theirs: tuple[str, ...]) -> list[int]:
    if len(ours) != len(theirs):
        raise ValueError(f"the reference has {len(ours)} sites, and the candidate {len(theirs)}")
    if not (are_named(ours) and are_named(theirs)):
        return list(range(len(ours)))
    if set(ours) != set(theirs):
        ours, theirs = (tuple(str(fold(name)) for name in names) for names in (ours, theirs))
    index = {name: site for site, name in enumerate(theirs)}
    sites = [index.pop(name, -1) for name in ours]
    if -1 in sites:
        raise ValueError(
            f"the candidate has no site {ours[sites.index(-1)]!r}; it has {show(theirs)}"
        )
    return sites
