"""Do the samples come from one law? By permuting cells, or else by flipping strata's signs."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import one_hot

from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein._support.randomness import uniform
from torchstein.data.units import N_BUCKETS
from torchstein.goodness import combination
from torchstein.goodness.combination import Scored
from torchstein.goodness.difference.contrasts import Sides
from torchstein.goodness.difference.pooled import cell_sums
from torchstein.goodness.draws import Draws
from torchstein.goodness.nulls.flips import Shares, flip_signs
from torchstein.goodness.patterns import top_eigenvalues
from torchstein.goodness.plan import Plan
from torchstein.probes.base import Probes


def permute(plan: Plan, sides: Sides, probes: list[Probes], generator: Generator) -> Draws:
    """The exact test. In each draw, the cells of every stratum are shared out anew."""
    rows, design = plan.rows.completed(plan.model, generator), sides.design
    sums = cell_sums(plan.model, probes, rows.data.codes, design.cells, len(design.members))
    # Cells are numbered stratum by stratum, so this order never leaves one.
    keys = uniform((plan.n_draws, len(design.strata)), generator).double() + design.strata
    members = torch.cat([design.members[None], design.members[keys.argsort(1)]])
    scored = [
        sides.described(_permuted(sides, family, own, members), own)
        for family, own in progress(zip(probes, sums, strict=True), "Permuting", len(probes))
    ]
    return Draws(plan.model, rows, combination.combine(scored), scored)


def _permuted(sides: Sides, probes: Probes, sums: Tensor, members: Tensor) -> Scored:
    """From (probes, cells) sums, and (1 + draws, cells) the sample that each cell is given to."""
    strata, table = sides.design.strata, sides.design.table.float()
    n_cells, own = table.sum(1), table.T[: len(sides)]
    values = sides.centred(sums)
    values -= (sides.by_stratum(values) / n_cells)[:, strata]
    # The variance of a sum that is drawn without replacement from each stratum.
    drawn = own * (n_cells - own) / (n_cells * (n_cells - 1))
    variances = drawn[:, strata] @ values.square().T
    scales = (variances + probes.floor + 1e-20).rsqrt()
    step, beyond = rows_per_piece(16 * len(members)), combination.threshold(scales.numel())
    tiles = []
    for side, scale in enumerate(scales):
        chosen = (members == side).float()
        starts = range(0, len(values), step)
        parts = (values[at : at + step] * scale[at : at + step, None] for at in starts)
        tiles.append(
            combination.join_norms([combination.norms(chosen @ p.T, beyond) for p in parts])
        )
    totals = sides.within @ values.T
    # A real difference swells the variance over permutations, as in the link from r to t.
    explained = totals.square() / (len(strata) - len(table))
    alone = (variances - explained).clamp(min=0).maximum(variances / sides.sizes.sum())
    belongs = one_hot(sides.design.members).float()

    def noise(indices: Tensor) -> Tensor:
        chosen = values[indices % len(values)]
        means = chosen @ belongs / (sides.sizes @ belongs)
        return (chosen - means @ belongs.T * sides.sizes) * sides.signs[indices // len(values)]

    contrasts, joint = sides.of(probes, sums), None
    if (places := contrasts.matrix_places()) is not None:
        joint = top_eigenvalues(places, (members == 0).float() @ (values.T * scales))
    return Scored(
        probes=contrasts,
        joint=joint,
        norms=combination.join_norms(tiles),
        standardised=(totals * scales).flatten(),
        scores=(totals / (alone + probes.floor + 1e-20).sqrt()).flatten(),
        noise=noise,
    )


def flip(plan: Plan, sides: Sides, probes: list[Probes], generator: Generator) -> Draws:
    """The test for units that cannot change places: weighted rows, blocks or unlike groups."""
    rows, design = plan.rows.completed(plan.model, generator), sides.design
    probes, codes = [family for family in probes if not family.skewed], rows.data.codes
    sums = cell_sums(plan.model, probes, codes, design.cells, len(design.members))
    # Rows that are dealt at random show what one independent row adds to a variance.
    n_hands = min(len(codes), 4 * N_BUCKETS)
    hands = torch.randperm(len(codes), generator=generator, device=codes.device) % n_hands
    dealt, fractions = (
        cell_sums(plan.model, probes, codes, hands, n_hands),
        hands.bincount() / len(codes),
    )
    families = []
    for family, own, mixed in zip(probes, sums, dealt, strict=True):
        variance = (mixed - mixed.sum(1, keepdim=True) * fractions).square().sum(1) / len(codes)
        alone = (sides.signs.square() @ sides.sizes)[:, None] * variance.float()
        parts = sides.by_stratum(sides.signs[:, None] * sides.centred(own)).flatten(0, 1)
        contrasts = sides.of(family, own)
        families.append(Shares(contrasts, parts, alone.flatten(), contrasts.floor))
    levels = next((f.parts for f in families if f.probes.name == "site"), families[0].parts)
    statistics, scored, obstacle = flip_signs(
        families,
        sides.by_stratum(sides.sizes),
        levels if rows.units.serial else None,
        plan.n_draws,
        generator,
    )
    by_name = {family.name: own for family, own in zip(probes, sums, strict=True)}
    scored = [sides.described(family, by_name[family.probes.name]) for family in scored]
    return Draws(plan.model, rows, statistics, scored, obstacle)
