"""Results with chosen contents, for the tests of their words and pictures."""

import numpy as np
from scipy import sparse

from torchstein.results.types import Finding, Result

AWKWARD_NAMES = (
    "<script>document.title='ran'</script>",
    "$x^$",
    '"><img src=x>\x1b[2J',
    "症状 {{ 7 * 7 }}",
    "a long name " * 20,
)


def make_result(n_sites=5, **changes):
    """A rejection whose one finding is the pair of site 0 and the middle site."""
    names = changes.get("names", tuple(f"s{site}" for site in range(n_sites)))
    random, middle = np.random.default_rng(0), n_sites // 2
    if n_sites > 2048:
        upper = sparse.diags_array(random.normal(size=n_sites - 1), offsets=1).tolil()
    else:
        upper = np.triu(random.normal(size=(n_sites, n_sites)), 1)
    upper[0, middle] = 9
    pair = (0, middle), (names[0], names[middle])
    chances = np.linspace(0.1, 0.9, 5)
    contents = {
        "statistic": 4000.0,
        "pvalue": 0.001,
        "null_distribution": 1 / random.uniform(size=999),
        "hypothesis": "Did this model produce the rows?",
        "route": "exact",
        "rows_used": 362,
        "question": "model",
        "n_rows": 1000,
        "effective_rows": 1000.0,
        "names": names,
        "findings": (Finding("pair", *pair, 0.001, 1, 9.0, "agreement", 0.52, 0.45),),
        "site_scores": random.normal(size=n_sites),
        "pair_scores": upper + upper.T,
        "discrepancy": 0.01,
        "gap": 0.0129,
        "calibration": np.stack([chances, chances + 0.02, np.full(5, 1000)], 1),
    }
    return Result(**contents | changes)
