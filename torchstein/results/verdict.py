"""A test's result in words, for the terminal, the notebook and the report alike."""

import textwrap
from typing import TYPE_CHECKING, NamedTuple

from torchstein._support.wording import apart, count, printable, rounded
from torchstein.results import sizes

if TYPE_CHECKING:
    from torchstein.results.types import Finding, Result

_WIDTH = 100
_INDENT = 12
_LISTED_NAMES = 6
_EXPECTED = {
    "model": "",
    "family": (
        "Expected values are those of the test's own fit of the family, and distances allow for "
        "that fit."
    ),
    "difference": "Covariances and higher moments are taken about the means of all samples.",
    "interactions": "Expected values are those of one fit, with each sample's own fields.",
}
_SUBJECTS = {
    "model": "This model",
    "family": "The model family",
    "difference": "Equality of the samples",
    "interactions": "Equality of the interactions",
}


class Line(NamedTuple):
    """One finding, as the cells of a table."""

    place: str
    description: str
    observed: str
    expected: str
    score: str
    pvalue: str
    size: str


class Verdict(NamedTuple):
    """What a result says: a headline, labelled paragraphs, the leading findings and notes."""

    outcome: str
    headline: str
    facts: list[tuple[str, str]]
    findings: list[Line]
    n_unlisted: int
    notes: list[str]
    key: str
    advice: str


def describe(result: "Result", level: float, most_findings: int = 5) -> Verdict:
    """The words for ``result``, judged at ``level``."""
    n_draws = len(result.null_distribution)
    subject = _SUBJECTS[result.question]
    draw = "permutation" if result.route == "permutation" else "bootstrap draw"
    p = p_phrase(result.pvalue, n_draws, level)
    evidence = f"({p}, from {count(n_draws, draw)})" if n_draws else f"({p})"
    facts = [("Hypothesis", result.hypothesis), ("Data", _data(result))]
    if result.family_pvalue is not None and result.question == "model":
        facts.append(("Family", _family(result.family_pvalue, result.family_resamples, level)))
    if result.decided:
        outcome = "rejected" if result.pvalue <= level else "not rejected"
        headline = f"{subject} is {outcome} at the {level:g} level {evidence}."
    else:
        outcome = "undecided"
        headline = f"The test cannot decide: {result.obstacle}."
    facts += sizes.facts(result, outcome == "rejected")
    if result.gap and not result.error_bounds:
        facts.append(("Gap", _gap(result.gap)))
    if outcome == "not rejected" and (not result.error_bounds or level * (1 + n_draws) < 1):
        facts.append(("Caution", _caution(n_draws, level, bool(result.samples))))
    if outcome == "rejected" and not result.findings:
        what = "difference" if result.samples else "misfit"
        facts.append(("Findings", f"The {what} could not be traced to one place."))
    key = _EXPECTED[result.question]
    if any(finding.size is not None for finding in result.findings[:most_findings]):
        key += " A size is the factor that would mend the model, with a 95% interval."
    mendable = outcome == "rejected" and not result.samples
    return Verdict(
        outcome,
        headline,
        [(label, printable(text)) for label, text in facts],
        [_line(finding, result, level) for finding in result.findings[:most_findings]],
        max(0, len(result.findings) - most_findings),
        [printable(note) for note in result.notes],
        f"Strongest first; each p is adjusted for the whole search. {key.strip()}".strip(),
        sizes.advice(result, level) if mendable else "",
    )


def p_phrase(pvalue: float, n_draws: int, level: float) -> str:
    """A p-value in words. At the bootstrap's floor of 1 / (1 + draws) it is only a bound.

    >>> p_phrase(0.001, 999, 0.05), p_phrase(0.002, 999, 0.05), p_phrase(0.0504, 9999, 0.05)
    ('p at most 0.001', 'p = 0.002', 'p = 0.0504')
    """
    if n_draws and pvalue * (1 + n_draws) <= 1 + 1e-6:
        return f"p at most {rounded(pvalue, up=True)}"
    return f"p = {apart(pvalue, level, digits=2)[0]}"


def as_text(verdict: Verdict) -> str:
    """The verdict as plain paragraphs."""
    paragraphs = list(verdict.facts)
    if verdict.findings:
        paragraphs.append(("Findings", verdict.key))
    lines = [_wrap("", verdict.headline), ""]
    lines += [_wrap(label.ljust(_INDENT), text) for label, text in paragraphs]
    for rank, line in enumerate(verdict.findings, 1):
        lines.append(_wrap(f"{rank}. ".rjust(_INDENT + 3), f"{line.place}: {line.description}"))
        comparison = f"observed {line.observed}, expected {line.expected}"
        lines.append(_wrap(" " * (_INDENT + 3), f"{comparison} ({line.score}, {line.pvalue})"))
        lines += [_wrap(" " * (_INDENT + 3), f"size: {line.size}")] * bool(line.size)
    if verdict.n_unlisted:
        lines.append(" " * _INDENT + f"and {verdict.n_unlisted:,} more")
    lines += [_wrap("To try".ljust(_INDENT), verdict.advice)] * bool(verdict.advice)
    lines += [_wrap("Note".ljust(_INDENT), note) for note in verdict.notes]
    return "\n".join(lines)


def _wrap(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _data(result: "Result") -> str:
    table = f"{count(result.n_rows, 'row')} of {count(len(result.names), 'site')}"
    text = result.data_description or table
    if result.n_missing:
        text += f", with {count(result.n_missing, 'missing value')}"
    if (effective := round(result.effective_rows)) < result.n_rows:
        text += f", worth about {count(effective, 'independent row')}"
    return text + "."


def _family(pvalue: float, n_draws: int, level: float) -> str:
    p = p_phrase(pvalue, n_draws, level)
    if pvalue <= level:
        return f"The family is rejected ({p}), so refitting would not remove the misfit."
    return f"The family is not rejected ({p}), so the misfit may be no more than estimation error."


def _gap(gap: float) -> str:
    return (
        f"The model's conditional probabilities are off by at least {rounded(gap, up=False)} on "
        "average (a 95% lower bound on their total variation from the data's)."
    )


def _caution(n_draws: int, level: float, between_samples: bool) -> str:
    if n_draws and 1 / (1 + n_draws) > level:
        return f"So few draws cannot give a p-value of {level:g}; raise n_resamples."
    if between_samples:
        return "Not rejecting does not show equality: more data may reveal a difference."
    return "Not rejecting does not show that the model is right: more data may reveal a misfit."


def place_of(finding: "Finding") -> str:
    """A finding's kind, with its sites or rows."""
    labels = finding.names or tuple(f"row {row}" for row in finding.rows[: _LISTED_NAMES + 1])
    more = ", …" if len(labels) > _LISTED_NAMES else ""
    listed = ", ".join(labels[:_LISTED_NAMES]) + more
    if finding.covariates:
        sites = [f"site{'s' * (len(labels) > 1)} {listed}"] if listed else []
        listed = ", acting on ".join([*finding.covariates, *sites])
    if finding.kind == "row" and listed:
        return printable(listed)
    return printable(f"{finding.kind} ({listed})" if listed else finding.kind)


def rest_of(result: "Result", sample: str) -> str:
    """What a sample is set against."""
    others = [name for name in result.samples if name != sample]
    return others[0] if len(others) == 1 else "the others"


def _line(finding: "Finding", result: "Result", level: float) -> Line:
    n_draws, description = len(result.null_distribution), finding.description
    observed, expected = apart(finding.observed, finding.expected)
    if finding.sample is not None:
        rest = rest_of(result, finding.sample)
        description += f", higher in {finding.sample if finding.direction > 0 else rest}"
        observed += printable(f" in {finding.sample}")
        expected += printable(f" from {rest}") * (result.question == "difference")
    elif meaning := sizes.meaning_of(finding):
        description += f"; {meaning}"
    if finding.sites and finding.rows:
        description += f"; it rests on row {finding.rows[0]}"
    distance = f"{abs(finding.score):.1f} sd {'above' if finding.direction > 0 else 'below'}"
    if finding.sample is None and (finding.observed - finding.expected) * finding.direction < 0:
        distance += " what the rest of each row predicts"
    return Line(
        place_of(finding),
        printable(description),
        observed,
        expected,
        "probability zero" if finding.kind == "impossible" else distance,
        p_phrase(finding.pvalue, n_draws, level),
        sizes.size_of(finding),
    )
