import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchstein.goodness.combination import pvalue, surprise

draws = st.lists(st.floats(0, 1e6), min_size=2, max_size=60).map(np.array)


@given(draws)
def test_no_ordering_of_the_draws_breaks_the_level(values):
    pvalues = np.array([pvalue(np.roll(values, -k)) for k in range(len(values))])
    assert all((pvalues <= p).mean() <= p + 1e-12 for p in pvalues)


@given(draws)
def test_surprise_is_finite_and_keeps_the_order(values):
    ordered = np.sort(values)
    surprises = surprise(values, ordered)
    assert np.isfinite(surprises).all()
    assert (np.diff(surprises) >= -1e-9).all()


def test_ties_count_against_rejection():
    assert pvalue(np.array([1.0, 1 - 1e-9, 0.0, 0.0])) == 0.5


def test_surprise_follows_an_exponential_tail_beyond_the_draws():
    values = np.random.default_rng(0).exponential(size=5000)
    np.testing.assert_allclose(surprise(values, np.array([1.0, 4, 12])), [1, 4, 12], rtol=0.15)
