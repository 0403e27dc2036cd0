"""Two short examples: real answers to a test, and a lattice with one planted error."""

import itertools
from collections.abc import Iterator

import torchstein as ts

# How many of 1,000 examinees gave each pattern of wrong and right answers, from 00000 to 11111,
# on section 6 of the Law School Admission Test. R. D. Bock and M. Lieberman (1970), "Fitting a
# response model for n dichotomously scored items", Psychometrika 35, 179-197.
LSAT6_COUNTS = (
    *(3, 6, 2, 11, 1, 1, 3, 4, 1, 8, 0, 16, 0, 3, 2, 15),
    *(10, 29, 14, 81, 3, 28, 15, 80, 16, 56, 21, 173, 11, 61, 28, 298),
)
PLANTED_PAIR = (0, 55)
PLANTED_COUPLING = 0.3
LATTICE_ROWS = 2000


def lsat6() -> "ts.Data":
    """The 1,000 rows of five answers, 1 for right."""
    patterns = list(itertools.product((0, 1), repeat=5))
    return ts.as_data(patterns, names=["Q1", "Q2", "Q3", "Q4", "Q5"], counts=LSAT6_COUNTS)


def planted_lattice() -> tuple["ts.Ising", "ts.Ising"]:
    """A 10×10 lattice, and the same with one more coupling between two distant sites."""
    model = ts.Ising.lattice((10, 10), coupling=0.2)
    couplings = model.couplings.detach().clone()
    couplings[PLANTED_PAIR] = couplings[PLANTED_PAIR[::-1]] = PLANTED_COUPLING
    return model, ts.Ising(couplings)


def paragraphs(seed: int = 0) -> Iterator[str]:
    """The demo's text, each piece as soon as it is known."""
    yield _heading("1. Real data: 1,000 examinees, five LSAT questions (Bock and Lieberman, 1970)")
    answers = lsat6()
    for family, question in (
        (ts.Independent, "Are the five answers independent?"),
        (ts.Ising, "Are couplings between pairs of answers enough?"),
    ):
        yield f"{question}\n>>> ts.gof_test(ts.fit(ts.{family.__name__}, answers), answers)"
        yield str(ts.gof_test(ts.fit(family, answers, rng=seed), answers, rng=seed))

    yield _heading("2. A planted error: one coupling among the 4,950 pairs of a 10×10 lattice")
    model, truth = planted_lattice()
    yield (
        f"The rows have a coupling of {PLANTED_COUPLING} between sites {PLANTED_PAIR[0]} and "
        f"{PLANTED_PAIR[1]}, which the model lacks. Can the test find it?\n"
        f">>> ts.gof_test(model, ts.sample(truth, {LATTICE_ROWS}))"
    )
    yield str(ts.gof_test(model, ts.sample(truth, LATTICE_ROWS, rng=seed), rng=seed))
    yield "Now try your own table:  torchstein test DATA.csv --fit ising --report report.html"


def _heading(text: str) -> str:
    return f"{text}\n{'=' * len(text)}"
