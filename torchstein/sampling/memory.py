"""What a population of chains remembers after a move, and the modes in which it stays."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchstein.model import Model
from torchstein.sampling.mixing import indicators

#: A feature must vary among about this many chains for its memory to count in full.
FEW_CHAINS = 3
#: The rows are cut into at most this many cells, which traffic then joins into modes.
MOST_CELLS = 24
#: Each mode keeps at least the first share of its chains. Sealed ones keep the second in all.
STAYING, SEALED = 0.85, 0.99
N_DIRECTIONS = 8


def memory(model: Model, before: Tensor, after: Tensor, *, jumps: bool = False) -> float:
    """The largest correlation between two states of the same chains: 0 if forgotten, 1 if frozen.

    It looks at each site, the energy, the sum of the codes and the sites' main direction. ``jumps``
    scramble all sites at once, so then it also looks at what the sites do against each other.
    """
    codes, n_chains = torch.stack([before, after]), len(before)
    sites = indicators(codes, model.n_states).float()
    sites -= sites.mean(1, keepdim=True)
    direction = sites[0, 0] + sites[0, -1] / 2
    for _ in range(3):
        direction = torch.nn.functional.normalize(sites[0] @ direction @ sites[0], dim=0)
    energy = model.log_density(codes.flatten(0, 1)).nan_to_num(0, 0, 0).view(2, -1, 1).float()
    totals = [sites @ direction[:, None], energy, codes.sum(2, True, dtype=torch.float32)]
    parts = [sites, _trimmed(torch.cat(totals, 2))]
    if jumps:
        anchors = sites[0].var(0).view(-1, model.n_sites).sum(0).topk(min(2, model.n_sites)).indices
        parts += [(codes == codes[..., anchor, None]).float() for anchor in anchors.tolist()]
        parts.append(_trimmed(_quadratic(sites)))
    first, second = (features := torch.cat(parts, 2)) - features.mean(1, keepdim=True)
    spread = (first.square() + second.square()).sum(0) / 2 + FEW_CHAINS
    largest = max(0.0, float(((first * second).sum(0) / spread).max()))
    # The largest of many estimates is too high, and the more so the weaker they are.
    return largest - (1 - largest**2) * math.sqrt(math.log(len(spread)) / n_chains)


def _trimmed(values: Tensor) -> Tensor:
    """(2, chains, features) between -2 and 2, so that no few chains outweigh the others."""
    values = values - values.mean(1, keepdim=True)
    reach = values.abs().topk(FEW_CHAINS + 1, 1).values[:, -1:].amin(0)
    return 2 * (values / (reach + 1e-3)).clamp(-1, 1)


def _quadratic(sites: Tensor) -> Tensor:
    """The main directions among all products of two sites, from the first state's Gram matrix."""
    others = 1 - torch.eye(sites.shape[1], device=sites.device)
    gram = (sites @ sites[0].T).square() * others
    gram -= gram.mean(2, keepdim=True)
    gram = (gram - gram.mean(1, keepdim=True)) * others
    return gram @ torch.linalg.eigh(gram[0]).eigenvectors[:, -N_DIRECTIONS:]


class Modes(NamedTuple):
    """Regions that local moves do not leave.

    Attributes:
        centres: (cells, features) mean indicators. A row belongs to the nearest.
        labels: (cells,) the mode of each.
        examples: (modes, sites) the codes of a typical row of each.
        sealed: False where local moves do leave them, if slowly.
    """

    centres: Tensor
    labels: Tensor
    examples: Tensor
    sealed: bool

    def of(self, model: Model, codes: Tensor) -> Tensor:
        """(m,): the mode of each row."""
        return self.labels[_nearest(indicators(codes, model.n_states).float(), self.centres)]


def find_modes(model: Model, path: Tensor) -> Modes | None:
    """From (times, chains, sites) states of local chains. None unless there are several modes.

    The cell that keeps the fewest of its chains joins its main destination, until all keep them.
    """
    points = indicators(path, model.n_states).float()
    centres, rows = _centres(points.mean(0)), points.flatten(0, 1)
    used, cells = _nearest(rows, centres).view(path.shape[:2]).unique(return_inverse=True)
    centres, labels = centres[used], torch.arange(len(used), device=path.device)
    while (size := int(labels.max()) + 1) > 1:
        starts, ends = labels[cells[:-1]], labels[cells[1:]]
        traffic = (starts * size + ends).flatten().bincount(minlength=size**2).view(size, size)
        traffic = traffic + traffic.T
        kept = traffic.diagonal() / traffic.sum(1)
        if kept.min() >= STAYING:
            break
        leaky = kept.argmin()
        destination = traffic.fill_diagonal_(0)[leaky].argmax()
        labels = labels.where(labels != leaky, destination).unique(return_inverse=True)[1]
    else:
        return None
    owners = labels[cells].flatten()
    examples = []
    for members in (owners == mode for mode in range(size)):
        typical = _nearest(rows[members].mean(0, keepdim=True), rows[members])
        examples.append(path.flatten(0, 1)[members][typical])
    return Modes(
        centres, labels, torch.cat(examples), bool(traffic.trace() >= SEALED * traffic.sum())
    )


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    return torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)


def _centres(points: Tensor) -> Tensor:
    """Lloyd's algorithm, from points that lie as far from each other as they can."""
    distances, picks = torch.cdist(points, points), [0]
    while len(picks) < MOST_CELLS:
        picks.append(int(distances[picks].amin(0).argmax()))
    centres = points[picks]
    for _ in range(3):
        cells = _nearest(points, centres).unique(return_inverse=True)[1]
        members = torch.nn.functional.one_hot(cells).T.float()
        centres = members @ points / members.sum(1, keepdim=True)
    return centres
