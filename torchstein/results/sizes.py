"""A result's sizes in words, and what to try next."""

import math
from typing import TYPE_CHECKING

from torchstein._support.wording import apart, rounded

if TYPE_CHECKING:
    from torchstein.results.types import Finding, Result

#: What each kind of bound is about. The order is that of the verdict.
SUBJECTS = {
    "site": "a site's frequency",
    "pair": "a pair's correlation",
    "triple": "a triple's interaction",
    "interaction": "a wider interaction",
    "population": "the law of the row totals",
    "scale": "the mean log-probability",
}
_RATIOS = {"site": "odds", "pair": "odds ratio"}
_REFINE = "ts.refine adds terms such as these, and keeps those that help on held-out rows."
_CAUSES = ("a covariate", "LatentTrait", "LatentClass", "KPairwise for binary sites")
_ADVICE = {
    "site": "Refit the fields: the model has some sites' frequencies wrong.",
    "pair": f"Let the named pairs depend on each other directly. {_REFINE}",
    "triple": f"Pairs are not enough. {_REFINE}",
    "interaction": f"Pairs are not enough. {_REFINE}",
    "slope": "Rescale the couplings of the named site.",
    "scale": "Fit the temperature with ts.fit(ts.Tempered(model), data), or change the penalty.",
    "strength": "Rescale all couplings and refit the fields, or change the couplings' penalty.",
    "population": "Something moves many sites at once. Try {causes}.",
    "covariate": "Fit with the named covariate, or its curve, in covariates=, or with more lags=.",
    "distance": "Add or change the couplings of all such pairs together.",
    "region": "Give the named region its own fields or couplings.",
    "spread": "The rows may mix several populations. Try a covariate, or LatentClass.",
    "mode": "The modes have the wrong weights. Fit by method='likelihood', which weighs them.",
    "row": "Look at the named rows: they may be errors, or come from another population.",
    "impossible": "Correct the named rows, or soften the constraint that they break.",
}


def size_of(finding: "Finding") -> str:
    """The term that would mend a finding, as a factor with its interval."""
    if finding.size is None or finding.interval is None:
        return ""
    logs = (finding.size, *finding.interval)
    if finding.kind == "scale":
        name, factors = "log-probabilities", [1 + value for value in logs]
    else:
        name = _RATIOS.get(finding.kind, "ratio of odds ratios")
        factors = [math.exp(min(value, 700)) for value in logs]
    size, low, high = (_factor(factor, 3 if 1 <= factors[0] < 2 else 2) for factor in factors)
    if factors[1] <= 1 <= factors[2]:
        far = f"at most {high}" if factors[0] > 1 else f"at least {low}"
        return f"{name} × {size} ({far}, but perhaps near 1)"
    return f"{name} × {size} ({low} to {high})"


def _factor(value: float, digits: int) -> str:
    """A factor, which is never rounded to 1, since that would mean no effect."""
    short = float(f"{value:.{digits}g}")
    return apart(value, 1, digits)[0] if short == 1 else f"{short:,g}"


def meaning_of(finding: "Finding") -> str:
    """What a finding's direction says, where its description does not."""
    if finding.kind == "scale" and finding.direction > 0:
        return "the model is too hot: its rows are more random than the data"
    if finding.kind == "scale":
        return "the model is too cold: it is surer of its favourite rows than the data"
    if not finding.cells[1:]:
        return ""
    others = [
        f"{', '.join(map(str, states))} ({'more' if direction > 0 else 'less'})"
        for states, direction in finding.cells[1:]
    ]
    return f"also off at {'; '.join(others)}"


def facts(result: "Result", rejected: bool) -> list[tuple[str, str]]:
    """The labelled paragraphs on how wrong the model is."""
    lines = [("Tolerance", _tolerance(result))] if result.tolerance is not None else []
    if bounds := result.error_bounds:
        lines.append(
            ("Errors", _largest(bounds)) if rejected else ("Ruled out", _ruled_out(bounds))
        )
        kind = max(bounds, key=bounds.__getitem__)
        if not rejected and result.question == "family" and bounds[kind][0]:
            error = f"{span(*bounds[kind])} in {SUBJECTS[kind]}"
            lines.append(("This fit", f"The family may fit, but this fit's error is {error}."))
    if rejected and result.excess_loss:
        lines.append(("Cost", _cost(*result.excess_loss, result.excess_share)))
    return lines


def advice(result: "Result", level: float) -> str:
    """What to try after a rejection, from its leading findings."""
    if result.close:
        return "Nothing, unless errors within the tolerance matter."
    if result.family_pvalue is not None and result.family_pvalue > level:
        return "Fit the same family to more rows."
    hints = dict.fromkeys(filter(None, (_ADVICE.get(f.kind) for f in result.findings[:5])))
    first, second = [*hints, "", ""][:2]
    untried = [cause for cause in _CAUSES if cause.split(" for ")[0] not in result.hypothesis]
    text = f"{first} {second}".format(causes=_joined(untried, "or"))
    # Error bounds and refine both need one joint law for the rows of a table.
    text = text.replace(f" {_REFINE}", "", text.count(_REFINE) - bool(result.error_bounds))
    return text.strip() or "Try a richer family, and rank the two with ts.compare."


def table(result: "Result") -> list[tuple[str, str]]:
    """Every kind of error bound: what it is about, and its interval."""
    bounds = result.error_bounds or {}
    return [(text, span(*bounds[kind])) for kind, text in SUBJECTS.items() if kind in bounds]


def span(low: float, high: float) -> str:
    """An interval, rounded outwards.

    >>> span(0.0, 0.0612), span(0.129, 0.2), span(0.3, math.inf)
    ('at most 0.062', '0.12 to 0.2', 'at least 0.3')
    """
    if not _bounded(low, high):
        return f"at least {rounded(low, up=False)}" if low else "unknown"
    upper = rounded(high, up=True)
    return f"{rounded(low, up=False)} to {upper}" if low else f"at most {upper}"


def _bounded(low: float, high: float) -> bool:
    """Rare states leave an upper end so far away that it says nothing."""
    return high <= max(1, 3 * low)


def _largest(bounds: dict[str, tuple[float, float]]) -> str:
    """Sites and pairs, and the kind that is most surely wrong."""
    wrong = [kind for kind in bounds if bounds[kind][0]]
    shown = {*_RATIOS, max(wrong, key=bounds.__getitem__, default="")}
    parts = [
        f"{span(*bounds[kind])} in {subject}"
        for kind, subject in SUBJECTS.items()
        if kind in shown and kind in bounds and (kind in wrong or _bounded(*bounds[kind]))
    ]
    if not parts:
        return "The rows are too few to say how large the largest error is."
    return (
        f"The largest error is {_joined(parts, 'and')} (95% intervals, in standard deviations of "
        "one row)."
    )


def _ruled_out(bounds: dict[str, tuple[float, float]]) -> str:
    kinds = [kind for kind in ("site", "pair", "triple") if kind in bounds]
    parts = [
        f"{rounded(bounds[kind][1], up=True)} in {SUBJECTS[kind]}"
        for kind in kinds
        if bounds[kind][1] <= 1
    ]
    if not parts:
        return "Nothing: the rows are too few, or some states too rare, to bound the errors."
    return (
        f"With 95% confidence, no error exceeds {_joined(parts, 'or')} (in standard deviations of "
        "one row). This bounds only what was searched."
    )


def _tolerance(result: "Result") -> str:
    bounds, limit = result.error_bounds, result.tolerance
    assert limit is not None
    if result.close:
        return f"The model is close: every error that was searched lies within {limit:g}."
    if not bounds:
        return f"The model is not shown to lie within {limit:g}, since it has no error bounds."
    if beyond := [SUBJECTS[kind] for kind, (low, _) in bounds.items() if low > limit]:
        return f"The model is not close: the error exceeds {limit:g} in {_joined(beyond, 'and')}."
    kind = max(bounds, key=lambda kind: bounds[kind][1])
    return (
        f"The model is not shown to be close. More rows could tell whether the error in "
        f"{SUBJECTS[kind]}, which is {span(*bounds[kind])}, lies within {limit:g}."
    )


def _cost(estimate: float, low: float, share: float | None) -> str:
    if not estimate:
        return "A quick correction gained nothing on held-out rows; ts.refine searches further."
    text = f"A corrected model gains {estimate:.2g} nats a row on held-out rows "
    text += f"(at least {rounded(low, up=False)})." if low else "(which may be chance)."
    if share is not None:
        percent = f"{100 * share:.2g}" if share < 0.1 else f"{100 * share:,.0f}"
        text += f" That is {percent}% of what this model gains over independent sites."
    return text


def _joined(parts: list[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
