"""The test of a stream, whose sums may lie on many ranks. One rank concludes for all."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchstein._support.ranks import Ranks
from torchstein._support.wording import count
from torchstein.data.dependence import BLOCK_MEMORIES, FEWEST_UNITS, MOST_BLOCKS, Dependence
from torchstein.data.fingerprints import parameter_fingerprint
from torchstein.data.history import longest
from torchstein.goodness.conclusion import THIS_MODEL, conclude, conclude_exactly, undecided
from torchstein.goodness.diagnosis import N_BINS, Diagnosis, as_curve, diagnose, diagnose_choices
from torchstein.goodness.effect import effect_size
from torchstein.goodness.nulls.signs import sign_bootstrap
from torchstein.goodness.stream import SIGN_VERSIONS, Stream
from torchstein.goodness.tails.outliers import Outliers
from torchstein.goodness.tails.parities import Parities
from torchstein.goodness.tally import SINGLE_PRECISION_ROWS, Accumulator
from torchstein.results.types import LEVEL, Result

#: Fewer rows than this may be the same on two ranks by chance.
FEWEST_REPEATED = 16
REPEATED = "Some ranks held the same rows as others, which were counted once."


class Share(NamedTuple):
    """What a rank tells the others about its rows."""

    n_rows: int
    n_missing: int
    fingerprint: int
    grouped: bool
    block: int
    dependence: Dependence | None


def pooled_test(stream: Stream) -> Result:
    """The test of this very model on the rows of all ranks. It leaves ``stream`` as it is."""
    ranks = stream.ranks
    sizes, started = zip(*ranks.gather((stream.n_rows, stream.sums is not None)), strict=True)
    if not any(sizes):
        raise ValueError("there are no rows to test")
    stream = stream.finished(None if any(started) else sum(sizes))
    if ranks.size > 1:
        identity = parameter_fingerprint(stream.model) + stream.pilot_print
        check_same_model(ranks.gather(identity if stream.n_rows else None))
    marks = (stream.fingerprint, stream.grouped, stream.block, stream.dependence())
    shares = ranks.gather(Share(stream.n_rows, stream.n_missing, *marks))
    counted = counted_once([(share.n_rows, share.fingerprint) for share in shares])
    notes = [REPEATED] * (len(counted) < sum(map(bool, sizes)))
    leader = max(counted, key=lambda rank: sizes[rank])
    if ranks.rank not in counted:
        stream.sums = stream.history = None
    shares = [shares[rank] for rank in counted]
    serial = longest(*(share.dependence for share in shares))
    in_units = any(share.grouped or share.block for share in shares)
    if in_units and stream.sums:
        n_blocks = max(_n_blocks(share, serial) for share in shares)
        _to_units(stream, _n_blocks(shares[counted.index(ranks.rank)], serial), n_blocks)
    sums = _added_up(stream, leader, sum(share.n_rows for share in shares))
    result = _concluded(stream, sums, shares, serial) if sums else None
    result = ranks.share(result, leader)
    if len(counted) > 1 and result.decided:
        own = partial(_diagnosis, stream, rejected=result.pvalue <= LEVEL)
        pooled = pooled_diagnosis(ranks, stream.n_rows if stream.sums else 0, own)
        result = replace(result, **pooled._asdict())
    if n_missing := sum(share.n_missing for share in shares):
        notes.append("Missing values were drawn from the model, given the rest of their row.")
    return replace(result, n_missing=n_missing, notes=(*result.notes, *notes))


def check_same_model(identities: list[str | None]) -> None:
    """Refuse ranks whose models differ. A rank without rows gives None."""
    if len(set(identities) - {None}) > 1:
        raise ValueError(
            "the ranks hold different models; give all of them the same parameters, "
            "on the same kind of device"
        )


def counted_once(shares: list[tuple[int, int]]) -> list[int]:
    """From each rank's number of rows and their fingerprint, the ranks with rows of their own."""
    return [
        rank
        for rank, share in enumerate(shares)
        if share[0] and (share[0] < FEWEST_REPEATED or share not in shares[:rank])
    ]


def _n_blocks(share: Share, serial: Dependence | None) -> int:
    """The independent units of one rank. Blocks have no gaps between them, so are twice as long."""
    if share.block and serial:
        joined = math.ceil(2 * BLOCK_MEMORIES * serial.memory / share.block)
        return max(1, share.n_rows // (share.block * joined))
    # Rows that were dealt at random though they depend on each other make a single unit.
    return 1 if share.dependence else MOST_BLOCKS


def _to_units(stream: Stream, n_own: int, n_blocks: int) -> None:
    """Lay a rank's units over ``n_blocks`` buckets, so that like times meet in like buckets."""
    assert stream.sums
    labels = torch.arange(stream.sums.n_buckets, device=stream.model.device)
    if stream.block:
        labels = (labels * stream.block * n_own // stream.n_rows).clamp(max=n_own - 1)
    stream.sums.regroup(labels % n_own * n_blocks // n_own, MOST_BLOCKS, SIGN_VERSIONS)


def _added_up(stream: Stream, leader: int, n_rows: int) -> Accumulator | None:
    """On the leader, the sums of all ranks."""
    ranks, own, device = stream.ranks, stream.sums, stream.model.device
    if ranks.size == 1:
        return own
    layout = own and {name: (sums.shape, sums.dtype) for name, sums in own.sums.items()}
    for name, (shape, dtype) in ranks.share(layout, leader).items():
        dtype = torch.float64 if n_rows > SINGLE_PRECISION_ROWS else dtype
        sums = own.sums[name].to(dtype) if own else torch.zeros(shape, dtype=dtype, device=device)
        sums = ranks.total(sums)
        if own:
            own.sums[name] = sums
    if own:
        own.parities.counts = {sites: counts.cpu() for sites, counts in own.parities.counts.items()}
    rest = ranks.gather((own.sizes.cpu(), own.outliers, own.parities) if own else None)
    if ranks.rank != leader or not own:
        return None
    own.sizes, own.outliers, own.parities = torch.zeros_like(own.sizes), Outliers(), Parities()
    for sizes, outliers, parities in filter(None, rest):
        own.outliers.merge(outliers, own.n_rows)
        own.parities.merge(parities)
        own.sizes += sizes.to(device)
    return own


def _concluded(
    stream: Stream, sums: Accumulator, shares: list[Share], serial: Dependence | None
) -> Result:
    model, n_rows = stream.model, sums.n_rows
    in_blocks, grouped = any(s.block for s in shares), any(s.grouped for s in shares)
    if sums.outliers.n_impossible or not (serial or grouped):
        codes = stream.history.codes if stream.history else torch.empty(0)
        return conclude_exactly(sums, codes, stream.n_resamples, stream.generator)
    filled = sums.sizes > 0
    n_units = int(filled.sum()) if in_blocks or grouped else 0
    size, error = effect_size(sums)
    fields: dict[str, Any] = {"n_rows": n_rows, "question": "model"}
    fields |= {"effect_size": size, "effect_error": error}
    if serial:
        units, worth = "blocks of rows", max(1.0, n_rows / serial.tau)
        note = (
            "The rows depend on their neighbours, "
            f"with an autocorrelation time of {serial.tau:.3g} rows."
        )
    else:
        units, worth = "sets of groups", float(n_rows)
        note = f"The groups were dealt into {count(n_units, 'independent set')}."
    fields["effective_rows"] = worth
    if n_units < FEWEST_UNITS:
        return undecided(
            model, THIS_MODEL, notes=(f"{note} {_advice(in_blocks, grouped)}",), **fields
        )
    sums.regroup((filled.cumsum(0) - 1).relu(), n_units, SIGN_VERSIONS)
    return conclude(
        model,
        sign_bootstrap(sums, stream.n_resamples, stream.generator, adjacent=in_blocks),
        partial(_diagnosis, stream),
        hypothesis=f"{THIS_MODEL} (sign-flip bootstrap over {n_units} {units}).",
        notes=(note,),
        **fields,
    )


def _advice(in_blocks: bool, grouped: bool) -> str:
    if grouped:
        return f"A test needs {FEWEST_UNITS}."
    sorting = "If they were only sorted, pass independent=True"
    if in_blocks:
        return f"A test needs {FEWEST_UNITS} blocks that outlast their memory. {sorting}."
    return (
        f"That showed only after the first rows had been taken as independent. {sorting}; "
        "independent=False tests them in blocks."
    )


def _diagnosis(stream: Stream, *, rejected: bool) -> Diagnosis:
    """The diagnosis of the rows that this rank has kept."""
    assert stream.sums
    if not (kept := stream.history):
        return diagnose_choices(stream.sums.conditionals, rejected=rejected and not stream.grouped)
    units = kept.marks if stream.grouped else None
    if stream.block:
        units = kept.marks * FEWEST_UNITS // stream.n_rows
    return diagnose(stream.model, kept.codes, stream.generator, rejected=rejected, units=units)


def pooled_diagnosis(ranks: Ranks, n_rows: int, own: Callable[[], Diagnosis]) -> Diagnosis:
    """The mean of the ranks' own diagnoses, weighted by their rows."""
    gathered = ranks.gather((n_rows, own()) if n_rows else None)
    sizes, parts = zip(*filter(None, gathered), strict=True)
    discrepancy, gap = np.average([part[:2] for part in parts], 0, sizes)
    chance, shown, cases = np.concatenate([part.calibration for part in parts]).T
    bins = np.minimum((chance * N_BINS).astype(int), N_BINS - 1)
    table = np.stack([np.bincount(bins, cases * value) for value in (chance, shown, 1)], 1)
    return Diagnosis(float(discrepancy), float(gap), as_curve(table))
