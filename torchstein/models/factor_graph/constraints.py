"""Hard zeros: the sites that they tie, rows to start from, and draws that reach every island."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.model import Model
from torchstein.models.factor_graph.elimination import Factor
from torchstein.sampling.entry import MixingError, Sampler

# A softened model is of use once this share of its rows break no constraint.
USEFUL_SHARE = 0.1
PILOT_ROWS = 256
PENALTY_STEPS = 10
# However few starts are wanted, this many searches are made before giving up.
FEWEST_SEARCHES = 64


def tied_sites(factors: Iterable[Factor]) -> list[list[int]]:
    """Blocks of sites such that changing one block, or one other site, at a time reaches every row.

    A site with a state that is allowed whenever any is can always take it, and is then out of
    the way. The constraints that are left join the other sites into blocks.

    >>> equal, never_both = torch.eye(2).log(), torch.tensor([[1, 1], [1, 0]]).log()
    >>> tied_sites([((0, 1), equal), ((1, 2), never_both), ((2, 3), never_both)])
    [[0, 1]]
    """
    from scipy.cluster.hierarchy import DisjointSet

    rules = [(list(scope), table.isfinite().cpu().numpy()) for scope, table in factors]
    rules_at = defaultdict(list)
    for k, (scope, allowed) in enumerate(rules):
        for site in [] if allowed.all() else scope:
            rules_at[site].append(k)
    waiting = set(rules_at)
    while waiting:
        site = waiting.pop()
        tables = [np.moveaxis(rules[k][1], rules[k][0].index(site), 0) for k in rules_at[site]]
        safe = np.all([(t >= t.any(0)).reshape(len(t), -1).all(1) for t in tables], 0)
        if safe.any():
            for k, table in zip(rules_at.pop(site), tables, strict=True):
                rules[k] = ([other for other in rules[k][0] if other != site], table[safe.argmax()])
                waiting.update(rules[k][0])
    blocks = DisjointSet(rules_at)
    for scope, allowed in rules:
        for site in [] if allowed.all() else scope:
            blocks.merge(scope[0], site)
    return [sorted(block) for block in blocks.subsets()]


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
