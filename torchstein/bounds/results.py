"""What ``bound`` and ``estimate`` return."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from torchstein._support.jsonable import jsonable
from torchstein._support.wording import printable, rounded

_ROUTES = {
    "enumeration": "by enumeration",
    "worst case": "at worst",
    "samples": "in the samples",
}


@dataclass(frozen=True, eq=False, repr=False)
class Bound:
    """An upper bound on |E_μ f − E_ν f|, for every f with the given Lipschitz constants.

    Attributes:
        value: The tightest of ``by_method``, which is inf if none applies.
        method: Its name, or None.
        by_method: The "contraction", "dobrushin" and "spectral" bounds.
        reasons: For each that is inf, the condition that failed.
        certified: Whether ``value`` is finite and proven outright, with no sampling behind it.
        confidence: The chance with which ``value`` holds. It is 1 unless it rests on samples.
        statistic: What f is, in words.
        trivial: Σ a_i, which bounds the difference between any two models.
        names: The reference's sites.
        contributions: (d,) each site's term in the Dobrushin bound, if that is finite.
        distances: (d,) the b_i, if a bound needed them; from samples, their plain means.
        distances_from: Where they came from.
        notes: What else a reader should know, in sentences.
    """

    value: float
    method: str | None
    by_method: dict[str, float]
    reasons: dict[str, str]
    certified: bool
    confidence: float
    statistic: str
    trivial: float
    names: tuple[str, ...]
    contributions: np.ndarray | None
    distances: np.ndarray | None
    distances_from: Literal["enumeration", "worst case", "samples"] | None
    notes: tuple[str, ...]

    def leading_sites(self, most: int = 5) -> dict[str, float]:
        """The sites whose conditionals add most to the Dobrushin bound, with their shares."""
        if self.contributions is None:
            return {}
        terms, total = self.contributions, self.contributions.sum()
        order = np.argsort(-terms / (total or 1), kind="stable")[:most]
        return {self.names[i]: float(terms[i] / total) for i in order if terms[i] > 1e-9 * total}

    def to_dict(self) -> dict[str, Any]:
        """The attributes as JSON values, with None for inf."""
        return dict(jsonable(self), leading_sites=self.leading_sites())

    def __repr__(self) -> str:
        claim = f"the means differ by at most {_rounded_up(self.value)} for {self.statistic}."
        if self.certified:
            lines = [f"Certified: {claim}"]
        elif self.method:
            lines = [f"With {100 * self.confidence:.10g}% confidence, {claim}"]
        else:
            lines = [f"No certificate for {self.statistic}: no bound applies."]
        for name, value in self.by_method.items():
            remark = self.reasons.get(name, "tightest" if name == self.method else "")
            lines.append(f"  {name:<12} {_rounded_up(value):<10} {remark}".rstrip())
        if self.distances is not None and self.distances_from:
            lines.append(
                f"The average site's conditionals differ by {self.distances.mean():.3g} in total "
                f"variation, {_ROUTES[self.distances_from]}."
            )
        if self.contributions is not None and (leading := self.leading_sites()):
            shares = ", ".join(f"{name} ({100 * share:.3g}%)" for name, share in leading.items())
            even = np.ptp(self.contributions) <= 1e-6 * self.contributions.max()
            lines.append("All sites add equally." if even else f"Sites that add most: {shares}.")
        return "\n".join(map(printable, [*lines, *self.notes]))


def _rounded_up(value: float) -> str:
    return rounded(value, up=True, digits=4) if math.isfinite(value) else "inf"


@dataclass(frozen=True)
class Interval:
    """A Monte Carlo estimate, with its standard error and an approximate 95% interval."""

    value: float
    error: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.4g} (95% interval {self.low:.4g} to {self.high:.4g})"


@dataclass(frozen=True, repr=False)
class Estimate:
    """What coupled chains say about E_ν f − E_μ f. It is never a certificate.

    Attributes:
        identity: E_ν f − E_μ f, through the Stein identity, without bias.
        basic: The basic bound. Noise in Δ_i h raises its value, which its interval allows for.
        n_samples: The rows drawn from the candidate.
        n_repeats: The pairs of chains run from each.
        longest: The most sweeps that a pair took to meet.
        certified: Always False.
    """

    identity: Interval
    basic: Interval
    n_samples: int
    n_repeats: int
    longest: float
    certified: bool = False

    def to_dict(self) -> dict[str, Any]:
        """The attributes as JSON values."""
        return dict(jsonable(self))

    def __repr__(self) -> str:
        return (
            "Estimates from coupled Glauber chains, not certificates:\n"
            f"  candidate's mean less the reference's  {self.identity}\n"
            f"  basic bound                            {self.basic}\n"
            f"{self.n_repeats} pairs of chains from each of {self.n_samples:,} rows all met "
            f"within {self.longest:g} sweeps."
        )
