"""A paragraph for a paper's methods, on what this very test did, with its references."""

from typing import TYPE_CHECKING

import torchstein
from torchstein._support.wording import count

if TYPE_CHECKING:
    from torchstein.results.types import Result

REFERENCES = {
    "Besag and Clifford, 1989": (
        "Besag, J. and Clifford, P. (1989). Generalized Monte Carlo significance tests. "
        "Biometrika 76, 633–642."
    ),
    "Besag and Clifford, 1991": (
        "Besag, J. and Clifford, P. (1991). Sequential Monte Carlo p-values. "
        "Biometrika 78, 301–304."
    ),
    "Hemerik, Goeman and Finos, 2020": (
        "Hemerik, J., Goeman, J. J. and Finos, L. (2020). Robust testing in generalized linear "
        "models by sign flipping score contributions. Journal of the Royal Statistical Society B "
        "82, 841–864."
    ),
    "Lee and others, 2016": (
        "Lee, J. D., Sun, D. L., Sun, Y. and Taylor, J. E. (2016). Exact post-selection inference, "
        "with application to the lasso. Annals of Statistics 44, 907–927."
    ),
    "Westfall and Young, 1993": (
        "Westfall, P. H. and Young, S. S. (1993). Resampling-Based Multiple Testing. Wiley."
    ),
    "Wilson, 2019": (
        "Wilson, D. J. (2019). The harmonic mean p-value for combining dependent tests. "
        "Proceedings of the National Academy of Sciences 116, 1195–1200."
    ),
    "Yang and others, 2018": (
        "Yang, J., Liu, Q., Rao, V. and Neville, J. (2018). Goodness-of-fit testing for discrete "
        "distributions via Stein discrepancy. International Conference on Machine Learning."
    ),
}

_FLIPS = "flipping the signs of the independent units' shares (Hemerik, Goeman and Finos, 2020)"
_ROUTES = {
    "exact": (
        "Each row was compared with copies made by reversible moves of the model, with which it is "
        "exchangeable if the model is right (Besag and Clifford, 1989). The p-value is exact, from "
        "{draws}."
    ),
    "signs": f"The p-value comes from {{draws}}, made by {_FLIPS}.",
    "jackknife": (
        "The family was fitted to all rows, and again without each set of independent units. The "
        f"p-value comes from {{draws}}, made by {_FLIPS}."
    ),
    "simulation": (
        "The p-value comes from a parametric bootstrap of {draws}, each of which was refitted, "
        "with sequential stopping (Besag and Clifford, 1991)."
    ),
    "permutation": "The p-value is exact, from {draws} that permute the samples' labels.",
    "kdsd": (
        "The statistic was the kernelised discrete Stein discrepancy, with {draws} of its "
        "bootstrap (Yang and others, 2018)."
    ),
}


def paragraph(result: "Result") -> tuple[str, list[str]]:
    """The paragraph, and the references that it cites."""
    claim = result.hypothesis.rpartition(" (")[0] or result.hypothesis.rstrip(".")
    sentences = [
        f"We used torchstein {torchstein.__version__} to test the hypothesis that "
        f"{claim[0].lower()}{claim[1:]}."
    ]
    if result.decided and (n_draws := len(result.null_distribution)) and result.route in _ROUTES:
        sentences.append(_ROUTES[result.route].format(draws=count(n_draws, "draw")))
    if result.findings:
        sentences.append(
            "The statistic was a weighted harmonic mean of tail probabilities (Wilson, 2019) over "
            "families of features of the rows. Findings were adjusted for the whole search by the "
            "resampled maximum (Westfall and Young, 1993)."
        )
    if any(finding.size is not None for finding in result.findings):
        sentences.append(
            "Their sizes are the coefficients of their terms, added together to the model and "
            "fitted by pseudolikelihood, or alone by likelihood where that left them unclear. "
            "The 95% intervals use sandwich errors, and allow "
            "approximately for selection (Lee and others, 2016)."
        )
    if result.error_bounds:
        sentences.append(
            "An error is the difference between a feature's means in the data and under the model, "
            "divided by its standard deviation under the model. The interval for the largest error "
            "of each kind allows for the search by Bonferroni's inequality."
        )
    if result.findings and result.excess_loss:
        sentences.append(
            "The cost is the gain in log-likelihood from an exponential tilt of the model, under "
            "eight-fold cross-validation."
        )
    if result.n_missing:
        sentences.append("Missing values were taken to be missing at random.")
    text = " ".join(sentences)
    return text, [entry for key, entry in REFERENCES.items() if key in text]
