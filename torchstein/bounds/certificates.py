"""The contraction, Dobrushin and spectral bounds."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchstein._support.checks import check_count
from torchstein._support.modes import plain_modes
from torchstein._support.randomness import Rng, make_generator
from torchstein.bounds.distances import Pair, enumerated_distances, upper_mean, worst_distances
from torchstein.bounds.factors import Factors
from torchstein.bounds.influence import influence_by_enumeration, influence_of_factors
from torchstein.bounds.norms import geometric_series, sparse_matrix, spectral_radius, symmetric_norm
from torchstein.bounds.results import Bound
from torchstein.bounds.statistics import named
from torchstein.exact.enumeration import can_enumerate
from torchstein.exact.functions import Statistic, lipschitz_constants
from torchstein.model import Model
from torchstein.sampling.vetting import vet

METHODS = ("contraction", "dobrushin", "spectral")

# Influences, norms and results are each raised by this factor, far more than float64 can lose.
_ROUND_UP = 1 + 1e-10
# Fields count as equal up to float32 rounding. What is left enters the spectral bound.
_EQUAL_FIELDS = 1e-6


class _NotApplicable(Exception):
    """A bound's condition fails. The message says which."""


@plain_modes()
def bound(
    reference: Model,
    candidate: Model,
    *,
    lipschitz: Any = None,
    n_samples: int | None = None,
    confidence: float = 0.95,
    rng: Rng = None,
) -> Bound:
    """|E_μ f − E_ν f| ≤ aᵀ (I − C)⁻¹ b, or the contraction or spectral bound if that is tighter.

    C_ij bounds how far site j moves μ_i, and b_i = E_ν TV(μ_i, ν_i). b_i is exact where the
    states can be enumerated, and otherwise a worst case over all rows, so the result is a proof.

    Args:
        reference: μ. Only this model needs weak dependence between its sites.
        candidate: ν, of any family. Sites are matched by name, and states by value.
        lipschitz: a_i, the most that f changes when site i does: one number, one for each site,
            a dict by site (0 for the rest), "magnetisation", "energy" (the reference's), or a
            statistic such as ``marginal(model, site)``. By default 1/d, which covers every
            average over sites of values between 0 and 1.
        n_samples: Take b_i from this many rows of ν, in place of the worst case. The result is
            tighter, but holds only with ``confidence``, and only if the sampler has mixed.
        confidence: The chance with which a sampled bound holds. Its margin is in the value.
        rng: The seed or generator for those rows.

    >>> import torchstein as ts
    >>> warm, cool = ts.Ising.lattice((8,), 0.2), ts.Ising.lattice((8,), 0.25)
    >>> result = bound(warm, cool, lipschitz=0.5)
    >>> {name: round(value, 6) for name, value in result.by_method.items()}
    {'contraction': 0.143932, 'dobrushin': 0.143932, 'spectral': 0.333333}
    """
    pair = Pair.of(reference, candidate)
    vet(reference)
    vet(candidate)
    constants, statistic = _statistic(lipschitz, reference)
    if n_samples is not None:
        n_samples = check_count(n_samples, "n_samples", 2)
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, not {confidence!r}")
    ours, theirs = Factors.of(reference), Factors.of(candidate, pair.matching)

    values, found = dict.fromkeys(METHODS, math.inf), None
    weights: dict[str, Tensor] = {}
    reasons: dict[str, str] = {}
    try:
        weights, reasons = _weights(_influence(pair, ours), constants)
        if weights:
            found = _weighted_distances(pair, ours, theirs, weights, n_samples, confidence, rng)
            values |= found.sums
    except _NotApplicable as failure:
        reasons = {name: reasons.get(name, str(failure)) for name in METHODS[:2]}
    try:
        values["spectral"] = _spectral(ours, theirs, constants)
    except _NotApplicable as failure:
        reasons["spectral"] = str(failure)

    values = {name: value * _ROUND_UP for name, value in values.items()}
    value = min(values.values())
    method = None if math.isinf(value) else min(values, key=values.__getitem__)
    sampled = found is not None and found.source == "samples" and method != "spectral"
    terms = weights["dobrushin"] * found.distances if found and "dobrushin" in weights else None
    trivial = float(constants.sum())
    return Bound(
        value=value,
        method=method,
        by_method=values,
        reasons=reasons,
        certified=method is not None and not sampled,
        confidence=confidence if sampled else 1.0,
        statistic=statistic,
        trivial=trivial,
        names=reference.names,
        contributions=None if terms is None else terms.cpu().numpy(),
        distances=found.distances.cpu().numpy() if found else None,
        distances_from=found.source if found else None,
        notes=_notes(value, trivial, found, theirs),
    )


def _statistic(lipschitz: Any, model: Model) -> tuple[Tensor, str]:
    if lipschitz is None:
        words = "any average over sites of values in [0, 1]"
        return lipschitz_constants(1 / model.n_sites, model), words
    if isinstance(lipschitz, str):
        lipschitz = named(lipschitz, model)
    words = "any f with these Lipschitz constants"
    words = lipschitz.name if isinstance(lipschitz, Statistic) else words
    return lipschitz_constants(lipschitz, model), words


def _influence(pair: Pair, factors: Factors | None) -> Any:
    if factors is not None:
        return influence_of_factors(factors) * _ROUND_UP
    if not can_enumerate(pair.reference):
        raise _NotApplicable(_no_factors("reference"))
    influence = influence_by_enumeration(pair.reference)
    influence.data += pair.rounding
    return influence


def _no_factors(role: str) -> str:
    return f"the {role} is too large to enumerate, and is not a product of small tables"


def _weights(influence: Any, constants: Tensor) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Both bounds are Σ w_i b_i. Their (d,) weights w, and the reason where there are none."""
    weights, reasons = {}, {}
    if (column := influence.sum(0).max()) < 1:
        weights["contraction"] = torch.full_like(constants, float(constants.max() / (1 - column)))
    else:
        reasons["contraction"] = f"the largest column sum of C is {column:.4g}, not below 1"
    radius = min(column, spectral_radius(influence))
    series = geometric_series(influence.T, constants.cpu().numpy()) if radius < 1 else None
    if series is not None:
        weights["dobrushin"] = constants.new_tensor(series)
    else:
        reasons["dobrushin"] = f"the spectral radius of C is {radius:.4g}, not below 1"
    return weights, reasons


class _Distances(NamedTuple):
    source: Literal["enumeration", "worst case", "samples"]
    distances: Tensor
    sums: dict[str, float]


@torch.no_grad()
def _weighted_distances(
    pair: Pair,
    ours: Factors | None,
    theirs: Factors | None,
    weights: dict[str, Tensor],
    n_samples: int | None,
    confidence: float,
    rng: Rng,
) -> _Distances:
    """b_i, and an upper bound on Σ w_i b_i for each method's weights."""
    columns = torch.stack(list(weights.values()), 1)
    worst = worst_distances(ours, theirs) if ours and theirs else torch.ones_like(columns[:, 0])

    def proven(source: Literal["enumeration", "worst case"], distances: Tensor) -> _Distances:
        sums = (distances @ columns).tolist()
        return _Distances(source, distances, dict(zip(weights, sums, strict=True)))

    if can_enumerate(pair.candidate):
        return proven("enumeration", enumerated_distances(pair).minimum(worst))
    if n_samples is None:
        if theirs is None:
            raise _NotApplicable(_no_factors("candidate") + "; n_samples would give b_i")
        return proven("worst case", worst)

    codes = pair.draw(n_samples, make_generator(rng, "bound", columns.device))
    total, rows = torch.zeros_like(worst), []
    for distances in pair.distances(codes):
        total += distances.sum(0)
        rows.append((distances + pair.rounding) @ columns)
    # Each bound is the mean of one number per row, so the risk is not split among the sites.
    risk = (1 - confidence) / len(weights)
    limits = zip(weights, torch.cat(rows).T, (worst @ columns).tolist(), strict=True)
    sums = {name: upper_mean(values, most, risk) for name, values, most in limits}
    return _Distances("samples", total / n_samples, sums)


def _spectral(ours: Factors | None, theirs: Factors | None, constants: Tensor) -> float:
    forms = [factors.ising_form() if factors else None for factors in (ours, theirs)]
    if forms[0] is None or forms[1] is None:
        role = "reference" if forms[0] is None else "candidate"
        raise _NotApplicable(f"the {role} is not an Ising model")
    drift = forms[0][2] - forms[1][2]
    if (largest := float(drift.abs().max())) > _EQUAL_FIELDS:
        raise _NotApplicable(f"the fields are not equal: they differ by up to {largest:.4g}")
    size = len(constants)
    halves = [sparse_matrix(edges, values, size) for edges, values, _ in (forms[0], forms[1])]
    first, second = (upper + upper.T for upper in halves)
    if (norm := symmetric_norm(abs(first)) * _ROUND_UP) >= 1:
        raise _NotApplicable(f"the norm of abs(L) is {norm:.4g}, not below 1")
    distance = math.sqrt(size) * symmetric_norm(first - second) + float(drift.norm())
    return float(constants.norm()) * distance / (2 * (1 - norm))


def _notes(
    value: float, trivial: float, found: _Distances | None, theirs: Factors | None
) -> tuple[str, ...]:
    notes = []
    if found and found.source == "samples":
        notes.append(
            "The contraction and dobrushin values include a margin for sampling error. They take "
            "the rows for exact draws from the candidate, so they rest on its sampler having "
            "mixed, which is checked but not proven."
        )
    if math.isfinite(value) and value >= trivial > 0:
        notes.append(f"That says nothing: no such f ranges over more than {trivial:.4g}.")
    if math.isinf(value):
        if theirs and spectral_radius(influence_of_factors(theirs)) < 1:
            notes.append("The candidate's sites are weakly dependent: swap the two models.")
        else:
            notes.append("torchstein.bounds.estimate gives an estimate from coupled chains.")
    return tuple(notes)
