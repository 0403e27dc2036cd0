"""Binomial limits for seeded calibration tests."""

import numpy as np
from scipy.stats import binom

# A correct test breaks one limit in this share of seeds.
FALSE_ALARM = 1e-3


#: Of so many trials, a route that rejects 10% of true models breaks the limit nine times in ten.
POOLED_TRIALS = 600


def assert_level(pvalues, *, uniform=True, levels=(0.05, 0.2, 0.5), slack=1.0):
    """Rejections are as rare as the level says and, if ``uniform``, as common.

    ``slack`` is the factor by which an approximate bootstrap may miss its level.
    """
    pvalues = np.asarray(pvalues)
    for level in levels:
        rejected, n = int((pvalues <= level).sum()), len(pvalues)
        most = binom.isf(FALSE_ALARM, n, min(level * slack, 1))
        least = binom.ppf(FALSE_ALARM, n, level / slack) if uniform else 0
        assert least <= rejected <= most, f"{rejected} of {n} rejected at {level}"
