"""Hard zeros: rows to start from, and draws when single-site moves cannot reach every row."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.model import Model
from torchstein.sampling.entry import MixingError, Sampler

# A softened model is of use once this share of its rows break no constraint.
USEFUL_SHARE = 0.1
PILOT_ROWS = 256
PENALTY_STEPS = 10
# However few starts are wanted, this many searches are made before giving up.
FEWEST_SEARCHES = 64


def possible_rows(model: Model, codes: Tensor, generator: Generator) -> Tensor:
    """``codes``, with each impossible row replaced by one of the possible ones."""
    impossible = model.log_density(codes).isneginf()
    if not impossible.any():
        return codes
    found = codes[~impossible]
    if not len(found):
        raise ValueError(
            f"{len(codes):,} searches found no row that the model's hard zeros allow, "
            "so no chain can start; its constraints may contradict each other"
        )
    picks = torch.randint(len(found), (len(codes),), generator=generator, device=codes.device)
    return torch.where(impossible[:, None], found[picks], codes)


def draw_by_softening(
    model: Model, softened: Callable[[float], Model], n_rows: int, generator: Generator
) -> Tensor:
    """Sample with a penalty in place of each hard zero, and keep the rows that pay none.

    Hard zeros can cut the rows into islands, whose weights no single-site chain would learn.
    A finite penalty joins them, and leaves the odds between possible rows as they were.
    """
    for step in range(1, PENALTY_STEPS + 1):
        sampler = Sampler(softened(2.0 * step), generator)
        rows = sampler.draw(PILOT_ROWS)
        share = float(model.log_density(rows).isfinite().float().mean())
        if share >= USEFUL_SHARE:
            break
    else:
        raise MixingError(
            "the chains did not mix: with its hard zeros softened, the model almost never gives "
            "a row that they allow"
        )
    kept = [rows[:0]]
    while (missing := n_rows - sum(map(len, kept))) > 0:
        rows = sampler.draw(min(int(1.2 * missing / share), 8 * rows_per_piece(model.n_sites)))
        kept.append(rows[model.log_density(rows).isfinite()])
    return torch.cat(kept)[:n_rows]
