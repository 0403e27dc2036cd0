"""The bootstrap for dependent rows: a draw flips the signs of whole independent buckets.

Each bucket gives its rows' probes less the mean of their copies, which has mean zero under the
model however the rows depend on each other. Its level is approximate.
"""

import torch
from torch import Generator, Tensor

from torchstein import _compiled
from torchstein.goodness.combination import Scored, threshold
from torchstein.goodness.nulls.versions import compiled_draws, general_draws, pick_versions
from torchstein.goodness.tally import Accumulator
from torchstein.probes.base import Probes


def sign_bootstrap(
    sums: Accumulator, n_resamples: int, generator: Generator, *, adjacent: bool
) -> list[Scored]:
    """Every family's norms in the data and in each draw.

    With ``adjacent``, buckets are blocks in time order, and sums of squares leave out the
    products of neighbours, which are never quite independent.
    """
    picks = pick_versions(sums.n_buckets, 2, n_resamples, generator)
    # The probes of unusual rows are so skewed that flips would misjudge them.
    families = [probes for probes in sums.probes if probes.name != "row"]
    return [_score(p, sums.sums[p.name], picks, sums.n_rows, adjacent) for p in families]


def _score(probes: Probes, sums: Tensor, picks: Tensor, n_rows: int, adjacent: bool) -> Scored:
    n_probes, n_buckets, _ = sums.shape
    copies = sums[..., 1:]
    centres = copies.mean(2)
    errors = (sums[..., 0] - centres).float()
    squares = errors.square().sum(1)
    # What the variance would be for independent rows.
    alone = (copies - centres[..., None]).float().square_().sum((1, 2))
    alone = alone * (copies.shape[2] + 1) / (copies.shape[2] * (copies.shape[2] - 1))
    variance = _variance(squares, alone + probes.floor + 1e-12, n_buckets)
    slots = picks + 2 * torch.arange(n_buckets, device=picks.device)
    draw = compiled_draws if _compiled.serves(sums) else general_draws
    parts = errors / variance.sqrt()[:, None]
    # The draws divide by the squares plus a floor, which this floor turns into 1.
    both = torch.stack([parts, -parts], 2)
    norms, _ = draw(both, 1 - squares / variance, slots, threshold(n_probes))
    if adjacent:
        signs = 1 - 2 * picks.float()
        norms[:, 0] -= 2 * (signs[:, 1:] * signs[:, :-1]) @ (parts[:, 1:] * parts[:, :-1]).sum(0)
    total = errors.sum(1)
    spread = (squares - total.square() / n_buckets).relu() * n_buckets / (n_buckets - 1)

    def noise(indices: Tensor) -> Tensor:
        return (copies[indices] - centres[indices, :, None]).flatten(1)

    return Scored(
        probes=probes,
        norms=norms,
        standardised=parts.sum(1),
        scores=total / _variance(spread, alone + probes.floor + 1e-12, n_buckets).sqrt(),
        observed=sums[..., 0].sum(1) / n_rows,
        expected=centres.sum(1) / n_rows,
        noise=noise,
    )


def _variance(squares: Tensor, alone: Tensor, n_buckets: int) -> Tensor:
    """The copies' variance times the family's usual inflation, unless the buckets show far more.

    The buckets' own squares would make a rare event that never came look like a certain error,
    and with few buckets they are too noisy to rank thousands of probes.
    """
    pooled = alone * (squares / alone).mean().clamp(min=1)
    return pooled.maximum(squares / (1 + 5 * (2 / n_buckets) ** 0.5))
